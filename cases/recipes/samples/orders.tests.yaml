- id: track
  inputs: {question: "Where is order 1042?", vip: true}
  tool_call: {name: track_order, arguments: {order: 1042}}
