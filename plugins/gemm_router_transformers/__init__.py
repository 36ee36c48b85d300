"""Runs a transformers model's linear and expert layers through the router."""

from gemm_router_transformers.config import GemmRouterConfig
from gemm_router_transformers.loading import load
from gemm_router_transformers.report import Report

__all__ = ["GemmRouterConfig", "Report", "load"]
