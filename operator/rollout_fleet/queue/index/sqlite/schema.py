"""The index's tables, as a script for each stored format.

Keys have no declared type, so that the id 1 and the id "1" stay apart. Times are Unix times, since a deadline
must outlast the process that set it. In a query, `+lease` keeps SQLite from using the index on that column.
"""

APPLICATION_ID = int.from_bytes(b"RFTQ")

LIVE, FREED, LOST = range(3)
"""A row's states. One that has left keeps its id, so that a repeated write cannot bring it back."""

_FORMAT_1 = """
-- One record, with the settings and the change counter.
CREATE TABLE queue (
    payloads TEXT, max_rows INTEGER, max_bytes INTEGER, free_after TEXT, changes INTEGER, is_deleted INTEGER
);

-- `written` counts all the rows that it has had, and so is the seq of the next.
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

-- The seq of each row's id, also after the row has left.
CREATE TABLE keys (part INTEGER, key, seq INTEGER, PRIMARY KEY (part, key)) WITHOUT ROWID;

-- The row ranges. `lead` is the seq of the group's first row. The version is the oldest in the group.
CREATE TABLE runs (
    part INTEGER, seq INTEGER, rows INTEGER, group_key, lead INTEGER, group_size INTEGER,
    epoch INTEGER, version INTEGER, state INTEGER, keys BLOB, PRIMARY KEY (part, seq)
);
CREATE INDEX runs_by_group ON runs (part, group_key) WHERE group_key IS NOT NULL;

-- Where one field of one range is stored. `forms` has the values' encodings.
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

-- The ranges that a task has yet to finish. `missing` counts the fields that it still waits for.
CREATE TABLE todo (
    task INTEGER, seq INTEGER, rows INTEGER, lead INTEGER, group_size INTEGER, epoch INTEGER, version INTEGER,
    missing INTEGER, lease INTEGER, PRIMARY KEY (task, seq)
) WITHOUT ROWID;
CREATE INDEX todo_ready ON todo (task, seq) WHERE missing = 0 AND lease IS NULL;
CREATE INDEX todo_ready_groups ON todo (task, lead) WHERE missing = 0 AND lease IS NULL;
CREATE INDEX todo_leased ON todo (lease) WHERE lease IS NOT NULL;
CREATE INDEX todo_by_version ON todo (task, version) WHERE version IS NOT NULL;
CREATE INDEX todo_by_epoch ON todo (task, epoch) WHERE epoch IS NOT NULL;

-- A lease with no token is a share that was dealt to a rank, and waits for that rank. A lease is parked
-- while its holder waits for another batch, and so may not end it before that one comes.
CREATE TABLE leases (
    id INTEGER PRIMARY KEY AUTOINCREMENT, task INTEGER, rank INTEGER, ranks INTEGER,
    token TEXT UNIQUE, seconds REAL, deadline REAL, is_parked INTEGER DEFAULT 0
);
CREATE INDEX leases_by_task ON leases (task, rank);

-- Leases that ended well, so that a repeated acknowledgement is not taken for a late one.
CREATE TABLE receipts (token TEXT PRIMARY KEY, time REAL);
CREATE INDEX receipts_by_time ON receipts (time);

INSERT INTO queue VALUES (NULL, 1000000, NULL, NULL, 0, 0);
"""

_FORMAT_2 = """
-- How many rows of each group are ready and free, so that a read finds whole groups without a search.
CREATE TABLE ready_groups (
    task INTEGER, lead INTEGER, rows INTEGER, group_size INTEGER, PRIMARY KEY (task, lead)
) WITHOUT ROWID;
CREATE INDEX whole_groups ON ready_groups (task, lead) WHERE rows >= group_size;
INSERT INTO ready_groups SELECT task, lead, sum(rows), group_size FROM todo
    WHERE missing = 0 AND lease IS NULL GROUP BY task, lead;

CREATE TRIGGER todo_added AFTER INSERT ON todo WHEN new.missing = 0 AND new.lease IS NULL BEGIN
    INSERT INTO ready_groups VALUES (new.task, new.lead, new.rows, new.group_size)
    ON CONFLICT DO UPDATE SET rows = rows + excluded.rows; END;
CREATE TRIGGER todo_removed AFTER DELETE ON todo WHEN old.missing = 0 AND old.lease IS NULL BEGIN
    UPDATE ready_groups SET rows = rows - old.rows WHERE task = old.task AND lead = old.lead; END;
CREATE TRIGGER todo_changed AFTER UPDATE OF missing, lease ON todo
WHEN (new.missing = 0 AND new.lease IS NULL) != (old.missing = 0 AND old.lease IS NULL) BEGIN
    INSERT INTO ready_groups VALUES (
        new.task, new.lead, iif(new.missing = 0 AND new.lease IS NULL, new.rows, -new.rows), new.group_size
    ) ON CONFLICT DO UPDATE SET rows = rows + excluded.rows; END;
CREATE TRIGGER group_emptied AFTER UPDATE ON ready_groups WHEN new.rows = 0 BEGIN
    DELETE FROM ready_groups WHERE task = new.task AND lead = new.lead; END;

-- The lease under which the chunk was written back, and its task.
ALTER TABLE chunks ADD COLUMN token TEXT;
ALTER TABLE chunks ADD COLUMN task INTEGER;

-- These tell which task is the trainer's. `last_ask` is a `LastRead` as JSON, and `writes` says that the
-- task has given rows more fields.
ALTER TABLE tasks ADD COLUMN last_ask TEXT;
ALTER TABLE tasks ADD COLUMN writes INTEGER DEFAULT 0;
ALTER TABLE tasks ADD COLUMN read_before_publish INTEGER DEFAULT 0;

-- Whether any of its rows has been given more fields.
ALTER TABLE partitions ADD COLUMN has_workers INTEGER DEFAULT 0;

-- A writer `is_open` while it can sample a prompt again, and `is_read` once a trainer has asked for rows.
ALTER TABLE writers ADD COLUMN is_open INTEGER DEFAULT 0;
ALTER TABLE writers ADD COLUMN is_read INTEGER DEFAULT 0;
ALTER TABLE writers ADD COLUMN min_version INTEGER;
ALTER TABLE writers ADD COLUMN has_left INTEGER DEFAULT 0;

-- The last group of each prompt of a stream, whose rows are the `rows` from `lead` on. `version` is the
-- last that the trainer had published when it took the group.
CREATE TABLE prompts (
    part INTEGER, stream TEXT, prompt INTEGER, writer TEXT, lead INTEGER, rows INTEGER, stage INTEGER,
    version INTEGER, PRIMARY KEY (part, stream, prompt)
);
CREATE INDEX prompts_by_lead ON prompts (part, lead);
CREATE INDEX prompts_presumed ON prompts (part) WHERE stage = 5;

-- The `StageEvent`s that their writer has yet to see.
CREATE TABLE news (id INTEGER PRIMARY KEY AUTOINCREMENT, writer TEXT, prompt INTEGER, stage INTEGER);
CREATE INDEX news_by_writer ON news (writer, id);
"""

UPGRADES = [script.split(";\n") for script in (_FORMAT_1, _FORMAT_2)]
"""For each format, the statements that make it from the one before."""
FORMAT = len(UPGRADES)
