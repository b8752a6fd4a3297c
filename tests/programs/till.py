"""Serves till.proto with grpcio. Prints its port, and each distinct order with its count when its input ends.

The argument `reflect` adds server reflection.
"""

import collections
import sys
from concurrent import futures
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection

messages, services = grpc.protos_and_services("till.proto")
orders: list[str] = []


class Till:
    def Pay(self, order: Any, context: Any) -> Any:
        shop = dict(context.invocation_metadata()).get("x-shop")
        orders.append(f"{order.customer} {sum(order.cents)} {order.patience.ToMilliseconds()} {shop}")
        if not order.customer:
            context.abort(grpc.StatusCode.NOT_FOUND, "no customer")
        return messages.Receipt(total=sum(order.cents))

    def Follow(self, order: Any, context: Any) -> Any:
        yield messages.Receipt()


server = grpc.server(futures.ThreadPoolExecutor(2))
services.add_TillServicer_to_server(Till(), server)
if "reflect" in sys.argv:
    reflection.enable_server_reflection(["shop.Till", reflection.SERVICE_NAME], server)
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
sys.stdin.read()
for order, count in collections.Counter(orders).items():
    print(f"{count} x {order}")
server.stop(None)
