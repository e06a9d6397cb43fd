// The second half of attention's backward pass: a team owns keys and values, and streams queries past them.
extern "C" __global__ void __launch_bounds__(TEAMS * TEAM_THREADS, RESIDENT) attention_key_gradients(PARAMETERS) {
    const Team team(Buffers{ARGUMENTS});
    if (team.idle) return;
    team.copy_keys_and_values<OWN>(team.memory, team.first_row);
    const Stream<true> stream(team);

    Keys::Sums key_sums = {};
    Values::Sums value_sums = {};
    stream.for_each_step([&](Scores& scores, unsigned stage) {
        Scores gradients = {};
        dots<Values>(gradients, team.memory + SECOND_OWN, stage + SECOND_STREAMED, team.memory + SECOND_EXCHANGE);
#pragma unroll
        for (int j = 0; j < STEP / 4; j++) {
            const Vector<float, 2> terms = ((const Vector<float, 2>*)(shared_memory + stage + ROW_TERMS))[thread_column(j)];
#pragma unroll
            for (int i = 0; i < THREAD_ROWS; i++) {
                at(scores, i, j) = quick_exp(at(scores, i, j) * UNIT - terms.items[0]);
                at(gradients, i, j) = at(scores, i, j) * (at(gradients, i, j) - terms.items[1]);
            }
        }
        add_weighted<Values>(value_sums, scores, stage + SECOND_STREAMED);
        add_weighted<Keys>(key_sums, gradients, stage);
    });
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++) {
        const int b = team.b, key = team.first_row + thread_row(i);
        const bool stored = key < (RAGGED ? team.keys : KEYS);
        const float factor = !team.sound ? NOT_A_NUMBER : key < team.keys;
        write_row<Keys>(stored ? (ITEM*)dk + DK_ROW(b, team.group, key) : nullptr, key_sums, i, factor * SCALE);
        write_row<Values>(stored ? (ITEM*)dv + DV_ROW(b, team.group, key) : nullptr, value_sums, i, factor);
    }
}
