-- The reuse index, in SQLite. Only the holder of the run lock opens it.
pragma locking_mode = exclusive;
pragma cache_size = -65536;  -- KiB; the keys of about four million images
create table if not exists shards (id integer primary key, file text unique, version text);
create table if not exists keys (hash integer, shard integer, primary key (hash, shard)) without rowid;
