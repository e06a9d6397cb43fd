// Attention's forward pass: a team owns queries, and streams keys and values past them with a running softmax.
__device__ inline void write_result(const Team& team, Values::Sums& sums, int i, float top, float total) {
#if SPLITS > 1
    write_split<Values>(team, sums, i, top, total);
#else
    const unsigned row = team.first_row + thread_row(i);
    const bool stored = row < (RAGGED ? team.rows() : ROWS);
    ITEM* to = stored ? (ITEM*)team.o + team.o_row(row) : nullptr;
    write_row<Values>(to, sums, i, !team.sound ? NOT_A_NUMBER : total == 0 ? 0 : 1 / total);
#if HAS_STATS
    if (stored && lane() % 4 == 0 && warp_part() == 0) team.stats[team.statistic(row)] = team.sound ? top + logf(total) : NOT_A_NUMBER;
#endif
#endif
}

extern "C" __global__ void __launch_bounds__(TEAMS * TEAM_THREADS, RESIDENT) attention_forward(PARAMETERS) {
    const Team team(Buffers{ARGUMENTS});
    if (team.idle) return;
    team.copy_queries<OWN>(team.memory, team.first_row);
    const Stream<false> stream(team);

    Values::Sums sums = {};
    float tops[THREAD_ROWS], totals[THREAD_ROWS] = {};
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) tops[i] = MINUS_INFINITY;
    stream.for_each_step([&](Scores& scores, unsigned stage) {
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
            float top = tops[i];
#pragma unroll
            for (int j = 0; j < STEP / 4; j++) top = fmaxf(top, at(scores, i, j));
            top = row_max(top);
            const float base = top == MINUS_INFINITY ? 0 : top, decay = quick_exp(tops[i] - base, UNIT);
            tops[i] = top, totals[i] *= decay;
#pragma unroll
            for (int j = 0; j < STEP / 4; j++) totals[i] += at(scores, i, j) = quick_exp(at(scores, i, j) - base, UNIT);
#pragma unroll
            for (int j = 0; j < 2 * Values::TILES * (MOST_STEPS > 1); j++) at(sums, i, j) *= decay;
        }
        add_weighted<Values>(sums, scores, stage + SECOND_STREAMED);
    });
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) write_result(team, sums, i, tops[i] * UNIT, row_sum(totals[i]));
}
