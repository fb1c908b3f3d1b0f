"""A writer process on nothing but stock pyarrow: writer.py URL RUN STREAM FIRST COUNT seal|hang."""

import json
import sys

import pyarrow as pa
import pyarrow.flight as fl

url, run_id, stream, first, count, ending = sys.argv[1:]
ids = range(int(first), int(first) + int(count))
rows = pa.table({"id": ids, "note": [f"row {i}" for i in ids]})

writer, replies = fl.connect(url).do_put(fl.FlightDescriptor.for_path("runs", run_id, stream), rows.schema)
writer.write_table(rows, max_chunksize=500)
if ending == "hang":
    print("written", flush=True)
    sys.exit(sys.stdin.read())
writer.write_metadata(pa.py_buffer(json.dumps({"seal": {"rows": rows.num_rows}}).encode()))
writer.done_writing()
print(replies.read().to_pybytes().decode())
writer.close()
