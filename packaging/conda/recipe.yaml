# From a checkout: rattler-build build -r packaging/conda -c conda-forge
package:
  name: xpshm
  version: "0.1.0"

source:
  path: ../..

build:
  skip: not linux
  script:
    - cargo install --locked --no-track --path . --root staged
    - staged/bin/xpshm install --prefix "$PREFIX"
    # conda removes the files itself.
    - rm -r "$PREFIX/share/xpshm"

requirements:
  build:
    - ${{ compiler('c') }}
    - ${{ stdlib('c') }}
    - rust >=1.88
  # The plugin loads into whichever UCX the job has, so it needs none of its own.
  run_constraints:
    - ucx >=1.13,<1.24

tests:
  - requirements:
      run:
        - ucx
    script:
      - xpshm run -- ucx_info -d | grep "Transport:.xpshm"
      - test -f "$PREFIX/include/xpshm.h"

about:
  summary: "A UCX shared-memory transport plugin: zero-copy over any XPMEM, and fast without one"
  license: BSD-3-Clause
  license_file: LICENSE
