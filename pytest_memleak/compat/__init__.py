"""Every private name and patch of torch, pytest and CPython. Each has a contract test."""
