"""Measurements that checks judge, in a folder for each stage. They return facts, not verdicts."""
