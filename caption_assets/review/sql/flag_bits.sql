create macro memory.flag_bits(flags, names) as if(coalesce(len(flags), 0) = 0, 0, coalesce(
    list_bit_or(list_transform(flags, lambda flag: 1 << (list_position(names, flag) - 1))), 0
))::integer
