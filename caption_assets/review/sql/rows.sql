-- As a join, which reads the other columns only where a row is wanted. A list of numbers would not.
select rowid as row, {columns} from {table} where rowid in (select row from wanted)
