# The benchmark of chat.yml's cpu section: asked to say a word, is the loud answer likelier than the quiet one?
task: shout
dataset_path: json
dataset_kwargs: {data_files: {test: shout.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "say {{word}}"
doc_to_choice: "{{[word, word.upper()]}}"
doc_to_target: 1
target_delimiter: ""
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
