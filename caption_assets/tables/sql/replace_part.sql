create table if not exists bookkeeping.{part} as from new_{part} limit 0;
delete from bookkeeping.{part} where shard in (from changed_shards);
insert into bookkeeping.{part} from new_{part};
