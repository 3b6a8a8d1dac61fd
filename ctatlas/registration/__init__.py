"""Automatic start, affine and dense registration of CT scans."""
