-- Replaces one captioner's answers for the images whose rows of `captions` have changed.
create or replace temp table recaptioned as
select image_id from changed_ids where changed_in = 'captions';

delete from {table} where image_id in (from recaptioned);
insert into {table} from new_{table} where image_id in (from recaptioned);
