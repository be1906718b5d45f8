"""The large plans that the tests and the benchmark share. Their tables are nearly empty."""

import hashlib

SMALL_TABLE = """
    CREATE TABLE small AS
        SELECT i AS id, i % 5 AS other, md5(i::text) AS tag FROM generate_series(1, 10) i
        DISTRIBUTED BY (id);
    ANALYZE small
"""

PARTITIONED_TABLE = """
    CREATE TABLE parted (id int, day int, amount int) DISTRIBUTED BY (id)
        PARTITION BY RANGE (day) (START (0) END (500) EVERY (1));
    INSERT INTO parted SELECT i, i * 37, i FROM generate_series(1, 10) i;
    ANALYZE parted
"""

TRIVIAL = "SELECT count(*) FROM small"

SLICES = " UNION ALL ".join(
    f"SELECT a.id + {i}, b.id FROM small a FULL JOIN small b ON a.other = b.other"
    for i in range(16)
)

PARTITIONS = " UNION ALL ".join(
    f"SELECT count(*), sum(amount) FROM parted WHERE amount > {i}" for i in range(12)
)

# The least that a scan can be, so that opening the partitions is most of the work.
PARTITIONS_UNFILTERED = " UNION ALL ".join(
    f"SELECT sum(amount + {i}) FROM parted" for i in range(12)
)


def constants(count: int = 50_000) -> str:
    """A join filtered by an array of MD5 strings, which has those of the even ids."""
    strings = ",".join(hashlib.md5(str(2 * i).encode()).hexdigest() for i in range(count))
    return (
        "SELECT count(*) FROM small a JOIN small b ON a.other = b.other"
        f" WHERE a.tag = ANY ('{{{strings}}}'::text[])"
    )
