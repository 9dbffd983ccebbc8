-- Turns the rows `old_<name>` of a table into `new_<name>`, and writes only those that differ.
-- A row whose keys stay keeps its place. The others come last.
create or replace temp table removed as
select place, image_id from old_{name} old anti join new_{name} new on {same_keys};

create or replace temp table altered as
select place, new.* from old_{name} old join new_{name} new on {same_keys}
where ({old_values}) is distinct from ({new_values});

create or replace temp table added as
select new.* from new_{name} new anti join old_{name} old on {same_keys} order by new.rowid;

insert into changed_ids
select image_id, '{name}' from (
    select image_id from removed union select image_id from altered union select image_id from added
);

update {table} set ({values}) = ({new_values}) from altered new where {table}.rowid = new.place;
delete from {table} where rowid in (select place from removed);
insert into {table} from added;
