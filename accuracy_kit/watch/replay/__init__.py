"""Compute a step again before its update, and leave no trace of that.

The real step never runs under a dispatch mode, which could change its bits. It only leaves a tape of its outermost
calls, and those are made again.
"""
