"""A job that fills a database in memory. It prints the guard's account as JSON."""

import dataclasses
import json
import sqlite3

from guardtrain.sensing import heap
from tests.training import MIB, diagnose, line_of

DATABASE = sqlite3.connect(":memory:")


def inserts(model, output):
    DATABASE.execute("insert into samples values (randomblob(?))", [MIB // 2])


if __name__ == "__main__":
    DATABASE.execute("create table samples (content)")
    top = diagnose(inserts, steps=300).diagnoses[0]
    print(json.dumps({**dataclasses.asdict(top), "line": line_of(inserts), "malloc": heap.allocator_name()}))
