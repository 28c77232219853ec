#!/usr/bin/env bash
# Unpacks the Debian packages that the tests need, and that are not installed, into .tools/; and grpcurl, from conda-forge.
# Nothing is installed and no service starts, so it needs no root.
set -euo pipefail
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
root="$tools/debian"
PATH="$tools/bin:$tools/grpcurl/bin:$PATH"

has() { command -v "$1" > /dev/null; }
has_data() { [ -e "/usr/share/$1" ] || [ -e "$root/usr/share/$1" ]; }

missing=()
{ has prometheus && has promtool; } || missing+=(prometheus)
{ { has alertmanager || has prometheus-alertmanager; } && has amtool; } || missing+=(prometheus-alertmanager)
has_data datasets/fashion-mnist || missing+=(dataset-fashion-mnist)
has_data games/fortunes/people || missing+=(fortunes fortunes-min)

# Debian's build looks for its templates under /usr/share, and has no flag for that. The unpacked copy gets
# another path of the same length, and a wrapper that makes that path lead to the unpacked templates.
relocate_alertmanager() {
    LC_ALL=C sed -i 's|/usr/share/prometheus/alertmanager|/dev/fd/9//prometheus/alertmanager|g' "$1" &&
        cat > "$tools/bin/alertmanager" << 'EOF' && chmod +x "$tools/bin/alertmanager"
#!/bin/sh
root="$(dirname "$0")/../debian"
exec "$root/usr/bin/prometheus-alertmanager" "$@" 9< "$root/usr/share"
EOF
}

unpack() (
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch" && mkdir -p lists/partial "$root" "$tools/bin" || exit
    if ! apt-get -qq download "$@" 2> /dev/null; then
        # The system's package lists are absent or stale. A private copy leaves them as they are.
        apt=(apt-get -qq -o "Dir::State::lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
        "${apt[@]}" update && "${apt[@]}" download "$@" || exit
    fi
    for package in ./*.deb; do
        dpkg-deb --extract "$package" "$root" || exit
    done
    for program in "$root"/usr/bin/*; do
        case ${program##*/} in
            '*') ;;
            prometheus-alertmanager) relocate_alertmanager "$program" || exit ;;
            *) ln -sf "../debian/usr/bin/${program##*/}" "$tools/bin/" ;;
        esac
    done
)

if [ ${#missing[@]} -gt 0 ]; then
    echo "Unpacking into .tools/: ${missing[*]}"
    if ! { has apt-get && unpack "${missing[@]}"; }; then
        cat >&2 <<EOF
Could not get these Debian packages, so the tests that need them are skipped: ${missing[*]}
Put prometheus, promtool, alertmanager and amtool from https://prometheus.io/download/ on the PATH or in .tools/bin,
and set FASHION_MNIST to a folder with the four files from https://github.com/zalandoresearch/fashion-mnist.
EOF
    fi
fi

# Debian has no grpcurl.
has grpcurl ||
    { has micromamba && micromamba create --yes --quiet --prefix "$tools/grpcurl" --channel conda-forge grpcurl; } ||
    echo "grpcurl is not on the PATH, so its test is skipped. Get it from https://github.com/fullstorydev/grpcurl" >&2

has chromium || has chromium-browser || has google-chrome ||
    echo "Chromium is not on the PATH, so the browser tests are skipped. On Debian: sudo apt-get install chromium" >&2
