"""The names that the folder ``app`` of an older deployment imports. No party runs a Flower app."""

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server, client = ServerApp(), ClientApp()
