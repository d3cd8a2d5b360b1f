"""The ledger's tables. Keys have no declared type, so that the id 1 and the id "1" stay apart."""

APPLICATION_ID = int.from_bytes(b"RFTQ")
FORMAT = 1

LIVE, FREED, LOST = range(3)
"""A row's states. One that has left keeps its id, so that a repeated write cannot bring it back."""

TABLES = """
CREATE TABLE queue (
    payloads TEXT, max_rows INTEGER, max_bytes INTEGER, free_after TEXT, changes INTEGER, is_deleted INTEGER
);
CREATE TABLE partitions (
    id INTEGER PRIMARY KEY, name TEXT UNIQUE,
    written INTEGER DEFAULT 0, rows INTEGER DEFAULT 0, bytes INTEGER DEFAULT 0, lost INTEGER DEFAULT 0
);

-- One for each rank of each stream. `stream` stays the same when it is resumed, and `name` does not.
CREATE TABLE writers (
    part_name TEXT, name TEXT UNIQUE, stream TEXT, epoch INTEGER, rank INTEGER, ranks INTEGER,
    is_done INTEGER, failure TEXT
);
CREATE INDEX writers_by_partition ON writers (part_name);

-- `seq` is a row's place in its partition.
CREATE TABLE keys (part INTEGER, key, seq INTEGER, PRIMARY KEY (part, key)) WITHOUT ROWID;

-- `lead` is the seq of the group's first row. The epoch and the version are the oldest in the group.
CREATE TABLE runs (
    part INTEGER, seq INTEGER, rows INTEGER, group_key, lead INTEGER, group_size INTEGER,
    epoch INTEGER, version INTEGER, state INTEGER, keys BLOB, PRIMARY KEY (part, seq)
);
CREATE INDEX runs_by_group ON runs (part, group_key) WHERE group_key IS NOT NULL;

CREATE TABLE pieces (
    part INTEGER, seq INTEGER, field TEXT, chunk INTEGER, rows INTEGER, size INTEGER,
    start INTEGER, entries BLOB, forms TEXT, PRIMARY KEY (part, seq, field)
);

-- A chunk is listed before it is written and until it is deleted, so no crash leaves one behind. `cells`
-- counts its values that are in use. With none, it is garbage from the time `due`.
CREATE TABLE chunks (id INTEGER PRIMARY KEY, name TEXT UNIQUE, part INTEGER, cells INTEGER, due REAL);
CREATE INDEX chunks_by_part ON chunks (part);
CREATE INDEX chunks_unused ON chunks (due) WHERE cells = 0;

-- `wanted` is the batch that a reader last asked for in vain, in rows or `in_groups`, until one gets a batch.
CREATE TABLE tasks (
    id INTEGER PRIMARY KEY, part INTEGER, name TEXT, fields TEXT,
    done INTEGER DEFAULT 0, stale INTEGER DEFAULT 0,
    wanted INTEGER DEFAULT 0, in_groups INTEGER DEFAULT 0, UNIQUE (part, name)
);

-- The runs that a task has yet to finish. `missing` counts the fields that it still waits for.
CREATE TABLE todo (
    task INTEGER, seq INTEGER, rows INTEGER, lead INTEGER, group_size INTEGER, epoch INTEGER, version INTEGER,
    missing INTEGER, lease INTEGER, PRIMARY KEY (task, seq)
) WITHOUT ROWID;
CREATE INDEX todo_ready ON todo (task, seq) WHERE missing = 0 AND lease IS NULL;
CREATE INDEX todo_ready_groups ON todo (task, lead) WHERE missing = 0 AND lease IS NULL;
CREATE INDEX todo_leased ON todo (lease) WHERE lease IS NOT NULL;
CREATE INDEX todo_by_version ON todo (task, version) WHERE version IS NOT NULL;
CREATE INDEX todo_by_epoch ON todo (task, epoch) WHERE epoch IS NOT NULL;

-- A lease with no token is a share that was dealt to a rank, and waits for that rank. One `is_parked`
-- if its holder asked for another batch in vain, and so may not end it before that comes.
CREATE TABLE leases (
    id INTEGER PRIMARY KEY AUTOINCREMENT, task INTEGER, rank INTEGER, ranks INTEGER,
    token TEXT UNIQUE, seconds REAL, deadline REAL, is_parked INTEGER DEFAULT 0
);
CREATE INDEX leases_by_task ON leases (task, rank);

-- Leases that ended well, so that a repeated acknowledgement is not taken for a late one.
CREATE TABLE receipts (token TEXT PRIMARY KEY, time REAL);
CREATE INDEX receipts_by_time ON receipts (time);
"""
