"""The normal form: programs that mean the same become the same IR before anything is scheduled.

After each pass:

    simplify                    An index is one polynomial in loop, block and thread variables
    replace_counters            A mutable integer that follows from the loop variables is an expression in them
    structure_control           Uniform jumps are branches or loop bounds, and no barrier repeats the compiler's own
    expand_powers               A square is a product, as under fast math are other small powers; a half is a root
    expose_masks                Beside products, a mask is a select on indices, with no fragment or arithmetic between
    merge_stores                An element gets one store, with selects in place of branches
    forward_stores              No iteration loads from memory what it has just stored there
    decode_by_element           A loop that decodes weights for a product has one iteration for each weight
    recognize_copies            A loop that only moves a box is a copy, with no guard that repeats the tensor's edge
    merge_arms                  A product that both arms of a loop's branch have stands outside the branch
    unroll_inner_loops          A loop's body is a straight list of tile operations, each on as large a part as possible
    keep_operands_in_registers  No shared tile only relays an accumulator to the next product
    join_scaled_steps           One loop scales a product and adds it to its total, with the rows' scales in registers
    keep_scores_in_place        A product's result is updated in its own fragment, and a copy makes the next operand
    move_scales                 Fast math: a scale has joined a multiplication that is made anyway, and `exp` is `exp2`
    split_live_ranges           A buffer holds one value at a time
    fuse_exponentials           Fast math: the argument of a softmax's exponential is one fused multiply-add
    elide_masks                 A mask stands under a uniform branch, which skips it where it hides nothing

To add a rule:

1. State it as an identity with side conditions, and not as a spelling. Ask `arith.Facts` for ranges,
   `analysis.dependence` for what may change places, and `analysis.uniformity` for what all threads agree on.
2. Rewrite towards the form that the later passes already make fast. If a pass here has that form as its result, the
   rule belongs in that pass. Otherwise give it a file, whose docstring shows the IR before and after, and list it
   above and in `pipeline/order.py`. A rule that needs to know who holds an element runs after `infer_layouts`.
3. A rule that changes a rounding applies only under `context.options.fast_math`.
4. Where the rule was wanted and a side condition failed, call `remark` with the line, the reason and what to change.
5. Test the result, and that `instructions` of `tests/passes/spellings.py` gives the same counts as for the plainest
   spelling. Add a program for each side condition, in which the rule must not apply.
"""
