"""grpc.aio with no model, no parsing and an empty answer: the ceiling for any server that is built on it."""

import sys

import grpc
import uvloop


async def answer(payload, context):
    return b""


async def main(address):
    server = grpc.aio.server()
    handlers = {"ModelInfer": grpc.unary_unary_rpc_method_handler(answer)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)])
    server.add_registered_method_handlers("inference.GRPCInferenceService", handlers)
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
