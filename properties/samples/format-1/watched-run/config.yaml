agent:
  conhead:
    act: silu
    layers: 1
    norm: rms
  dec:
    simple:
      act: silu
      block_space: 2
      bspace: 2
      layers: 1
      norm: rms
      outer: false
      strided: false
  dyn:
    rssm:
      absolute: false
      act: silu
      classes: 4
      dynlayers: 1
      imglayers: 1
      layers: 1
      norm: rms
      obslayers: 1
      unimix: 0.01
  enc:
    simple:
      act: silu
      bspace: 2
      layers: 1
      norm: rms
      outer: false
      strided: false
    spaces: .*
  rewhead:
    act: silu
    bins: 5
    layers: 1
    norm: rms
    output: symexp_twohot
env:
  game:
    repeat: 1
task: game_level
