"""Coding agents behind the session gate: in virtual time, and live beside other routers."""
