// The first half of attention's backward pass: a team owns queries, and streams keys and values past them.
// It leaves two terms of each row for the second half: its statistic, and its output times its upstream gradient.
__device__ inline Vector<float, 2> terms_of(const Team& team, int row) {
    constexpr int RUN = 16 / ITEM_BYTES;
    float statistic = MINUS_INFINITY, product = 0;
    if (row < team.rows()) {
        statistic = team.stats[team.statistic(row)];
        const i64 start = team.o_row(row);
#pragma unroll
        for (int first = 0; first < VALUE_SIZE; first += 4 * RUN) {
            const int column = first + lane() % 4 * RUN;
            if (column >= VALUE_SIZE) continue;
            const auto o = read_floats<RUN>((const ITEM*)team.o + start + column);
            const auto upstream = read_floats<RUN>((const ITEM*)team.upstream + start + column);
#pragma unroll
            for (int k = 0; k < RUN; k++) product += o.items[k] * upstream.items[k];
        }
    }
    // For a row that sees no key, +inf makes every probability 0.
    return {statistic == MINUS_INFINITY ? -MINUS_INFINITY : statistic, row_sum(product)};
}

extern "C" __global__ void __launch_bounds__(TEAMS * TEAM_THREADS, RESIDENT) attention_query_gradient(PARAMETERS) {
    const Team team(Buffers{ARGUMENTS});
    if (team.idle) return;
    team.copy_queries<OWN>(team.memory, team.first_row);
    const Stream<false> stream(team);
    Vector<float, 2> terms[THREAD_ROWS];
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) terms[i] = terms_of(team, team.first_row + thread_row(i));

    Keys::Sums sums = {};
    stream.for_each_step([&](Scores& scores, unsigned stage) {
        Scores gradients = {};
        dots<Values>(gradients, team.memory + SECOND_OWN, stage + SECOND_STREAMED, team.memory + SECOND_EXCHANGE);
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
#pragma unroll
            for (int j = 0; j < STEP / 4; j++) {
                const float probability = quick_exp(at(scores, i, j) * UNIT - terms[i].items[0]);
                at(gradients, i, j) = probability * (at(gradients, i, j) - terms[i].items[1]);
            }
        add_weighted<Keys>(sums, gradients, stage);
    });
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) {
        const unsigned row = team.first_row + thread_row(i);
        if (row < TERM_ROWS && lane() % 4 == 0 && warp_part() == 0 && team.split == 0)
            ((Vector<float, 2>*)made_row_terms)[team.folded(row, TERM_ROWS)] = terms[i];
#if SPLITS > 1
        write_split<Keys>(team, sums, i, 0, 1);
#else
        const int b = team.b;
        ITEM* to = row < (RAGGED ? team.rows() : ROWS) ? (ITEM*)dq + DQ_ROW(b, team.head(row), row / SHARING) : nullptr;
        write_row<Keys>(to, sums, i, team.sound ? SCALE : NOT_A_NUMBER);
#endif
    }
}
