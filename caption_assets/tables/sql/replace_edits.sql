insert into changed_ids
select image_id, 'edits' from ((from edits except from new_edits) union (from new_edits except from edits));
delete from edits;
insert into edits from new_edits;
