from gd2po_trl.packing.planning import MemoryModel, Row, end_of_pass


def plan(live, size, prompt_length=100, completion_length=10, group=4, processes=1):
    memory = MemoryModel(computed=1, attended=0, scored=0, shared=True)
    rows = [Row(index // group, prompt_length, completion_length, flag == "1") for index, flag in enumerate(live)]
    count = len(rows) // processes
    return end_of_pass([rows[p * count : (p + 1) * count] for p in range(processes)], 0, count, size, memory)


def test_a_pass_stays_within_the_padded_micro_batch():
    assert plan("1" * 32, size=4) == 8  # two groups take 280 tokens of 440, and three 420
    assert plan("1" * 32, size=4, prompt_length=1, completion_length=100) == 4
    assert plan("1111" + "0" * 28, size=4, prompt_length=1, completion_length=100) == 32


def test_a_pass_ends_between_groups_where_it_can():
    assert plan("1" * 32, size=4, group=16, prompt_length=60, completion_length=5) == 16  # though 20 rows would fit


def test_the_busiest_process_decides():
    assert plan("0" * 32 + "1" * 32, size=4, processes=2) == 8
