# kernelfarm reads this file when it is in the current folder, or when --config names it. Flags override it.
# Every key is optional. Durations read like 90s, 10m, 1h30m or 3d.

llm:
  # With no model, the search uses starter kernels, TorchInductor's code, rewrites and parameter mutation.
  # API keys come from the environment (OPENAI_API_KEY, ANTHROPIC_API_KEY and so on), never from this file.
  # model: openai/my-model                # any litellm name, as PROVIDER/MODEL
  # api_base: http://127.0.0.1:8000/v1    # a local or self-hosted server
  # temperature: 0.8                      # default: the provider's
  # max_tokens: 16000                     # default: the provider's
  # input_price: 0.5                      # dollars for a million tokens, for models that litellm has no price for
  # output_price: 2
  # models:                               # further models, which share the calls by what they yield
  #   - openai/my-other-model             # takes api_base, temperature and max_tokens from above
  #   - model: openai/my-large-model
  #     api_base: http://127.0.0.1:8001/v1
  #     input_price: 3
  #     output_price: 15
  # max_cost_usd: 20                      # over the whole campaign
  # max_total_tokens: 5000000             # over the whole campaign, prompts and replies
  # forecast_model: openai/my-small-model # default: the leading model
  timeout: 10m                            # for one call
  concurrency: 4                          # calls in flight
  forecast: true                          # ask the model to forecast its proposals' speed, for the gate

search:
  # budget: 200                           # judged candidates, over the whole campaign
  # time: 30m                             # for one run
  # device_time: 8h                       # over the whole campaign, added up over devices
  # target_speedup: 2                     # end a task's search at this speed-up over the baseline
  # roofline_share: 0.9                   # or at this share of the roofline
  # stall: 100                            # or after so many candidates with no new best
  # seed: 1
  # language: [cpp, opencl]               # also triton, cuda, hip, sycl; default: cpp on a processor, triton on a card
  # axes: [memory, algorithm, launches]   # of the grid; [] is a single cell; default: the archive's
  # selection: gradient                   # of a model's parents: uniform, fitness, greedy, islands or gradient
  # parameter_selection: greedy           # the same, for parameter changes
  # islands: 4
  # bandit: true                          # share calls among operators and models by their yield
  # focus: true                           # move the budget to the tasks that still gain
  # tuning: 6                             # points tried on a promising template; 0 is off
  # plans: true                           # keep a scored backlog of ideas
  # guidance: true                        # evolve the prompts' advice
  # bottlenecks: true                     # name a parent's bottleneck in its prompt
  # lessons: true                         # true is your shared book, false is none; or a path

surrogate:
  # width: 4                              # proposals for each that is measured; 1 turns the gate off
  # audit: 0.02                           # the share of the skipped that is measured anyway
  # confidence: 0.1                       # a forecast with less skips nothing
  # device_price: 2.5                     # dollars an hour, to weigh against a forecast's price
  # learned: true                         # the forecaster that needs no key
  # priors: [runs/earlier]                # campaigns that it starts from

judge:
  # timeout: 5m                           # for one candidate, build included
  # allow_library_only: false             # true accepts candidates with no kernel of their own
  # memory_limit_gb: 8                    # for one candidate
  # threads: 4                            # for the baselines and the candidates alike

# device: cpu                             # cpu, cuda, rocm, xpu, or such as cuda:1; default: every card, else cpu

# Listed agents replace the local one, and may be added or removed during a run. Paths are relative to this file.
# agents:
#   - address: 127.0.0.1:7411             # on loopback, or through an SSH tunnel
#     token_file: lab.token
#   - address: gpu1.example.org:7411
#     token_file: lab.token
#     tls_ca: ca.pem                      # needed off loopback; `kernelfarm credentials` makes it
lease: 30s                                # an agent that is silent for this long loses its work to another

# metrics: 127.0.0.1:9464                 # serve a run's figures to Prometheus

# ray: local                              # or a cluster's HOST:PORT; proposing and cross-compiling then run there
