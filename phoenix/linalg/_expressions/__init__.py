"""Lazy expressions over matrices. docs/design/expressions.md explains how they are computed.

This package works on tiles and does not import `Matrix`, which is built on it.
"""
