def test_the_text_is_the_same_and_the_tokens_a_round_are_reported(run, tiny):
    command = ["generate", tiny, "hi", "--max-new-tokens", 7, "--device", "cpu", "--compiler", "none"]

    result = run(*command, "--draft", tiny, "--draft-steps", 2, "--draft-width", 1)

    assert (result.status, result.out) == (0, run(*command).out)
    assert result.err.endswith("tokens: 7; 3.00 a round\n")
