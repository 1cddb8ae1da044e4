version: 3
model: your-model
temperature: 0.2
system: |
  Turn the meeting notes into a list of decisions.
test_cases:
  - name: two-decisions
    input: We ship 3.10 on Friday, with no beta. The launch post moves to Monday.
    expected_contains: [3.10, no, Monday]
    min_bullets: 2
    reference_output: "- Ship 3.10 on Friday, with no beta.\n- Publish the launch post on Monday."
