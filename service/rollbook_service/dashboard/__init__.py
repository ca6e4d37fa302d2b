"""The dashboard: a page of plain files, the private JSON routes behind it, and the processes that answer them."""

from rollbook_service.dashboard.routes import Dashboard

__all__ = ["Dashboard"]
