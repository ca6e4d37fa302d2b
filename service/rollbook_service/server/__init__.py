"""The running service: its gRPC and HTTP sides, who may use them, and its metrics."""

from rollbook_service.server.lifetime import Server, Settings, serving, serving_in_thread

__all__ = ["Server", "Settings", "serving", "serving_in_thread"]
