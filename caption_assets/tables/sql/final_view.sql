create temp view final as
from final_variants where list_contains(getvariable('final_variants'), variant)
