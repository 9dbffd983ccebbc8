-- The share above which a split would take an image from train.
select min(lot) from draws join members using (group_id) join chosen using (image_id)
where draws.name = $name and split = 'train'
