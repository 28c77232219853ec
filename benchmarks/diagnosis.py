"""The time and peak memory of `sidecar diagnose` on pretrained DistilBERT, as the data grows.

python benchmarks/diagnosis.py [--sentences 256,1024] [--model MODEL]

Each row is one run of the whole command, from Python's start to its exit, on English from Debian's `fortunes`.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

# Installed, or unpacked by `make tools`.
ROOTS = Path(__file__).parents[1] / ".tools/debian", Path("/")
FORTUNES = max((root / "usr/share/games/fortunes" for root in ROOTS), key=Path.exists)
TOPICS = ("people", "wisdom", "science", "literature", "work", "politics", "computers", "definitions")


def sentences(count):
    """Of 30 to 200 characters, in a fixed random order."""
    entries = (text for name in TOPICS for text in (FORTUNES / name).read_text(encoding="utf-8").split("\n%\n"))
    texts = [text for entry in entries if 30 <= len(text := " ".join(entry.split())) <= 200 and text.isprintable()]
    return random.Random(0).sample(texts, count)


def run(model, data):
    """The seconds, the peak memory in MB, and the diagnosis."""
    command = [sys.executable, "-m", "sidecar", "diagnose", model, "--data", data, "--json"]
    started = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    if not output:
        sys.exit("sidecar diagnose failed")
    return perf_counter() - started, usage.ru_maxrss / 1024, json.loads(output)


def main():
    from timing import hardware, header, row

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sentences", default="256,1024")
    parser.add_argument("--model", default="hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    options = parser.parse_args()
    print(hardware("cpu"), end="\n\n")
    header("sentences", "seconds", "peak memory, MB", "rows for each costly measure", "findings")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "sentences.txt")
        for count in map(int, options.sentences.split(",")):
            data.write_text("\n".join(sentences(count)), encoding="utf-8")
            seconds, memory, found = run(options.model, data)
            rows = ", ".join(f"{name} {rows}" for name, rows in found["rows"].items() if name != "statistics")
            row(count, f"{seconds:.0f}", f"{memory:,.0f}", rows, len(found["findings"]))


if __name__ == "__main__":
    main()
