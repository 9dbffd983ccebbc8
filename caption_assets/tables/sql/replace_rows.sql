-- Turns the rows `old_<table>` of a table into `new_<table>`, and writes only those that differ.
-- A row whose keys stay keeps its place. The others come last.
create or replace temp table removed as
select place, image_id from old_{table} anti join new_{table} using ({keys});

create or replace temp table altered as
select place, new.* from old_{table} old join new_{table} new using ({keys})
where ({old_values}) is distinct from ({new_values});

create or replace temp table added as
select new.* from new_{table} new anti join old_{table} using ({keys}) order by new.rowid;

insert into changed_ids
select image_id, '{table}' from (
    select image_id from removed union select image_id from altered union select image_id from added
);

update {table} set ({values}) = ({new_values}) from altered new where {table}.rowid = new.place;
delete from {table} where rowid in (select place from removed);
insert into {table} from added;
