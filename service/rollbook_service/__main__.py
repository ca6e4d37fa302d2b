"""`python -m rollbook_service` is the `rollbook` command."""

from rollbook_service.cli import main

if __name__ == "__main__":
    main()
