# One job, with a peer in each container. See docs/deployment.md.
#
#   docker compose up --scale peer=3       run the LU on three peers
#   docker compose up -d --scale peer=5    in mid-run: two more join (fewer: some drain)
#   docker compose down --volumes          clear up, so that the job can run again
#
# To run a program of your own, put it in deploy/app with its modules and requirements.txt:
#
#   PROGRAM="train.py --epochs 10" docker compose up --build --scale peer=3
#
# To run an mpi4py program whose ranks move when you scale, and outlive `docker kill`:
#
#   export PHOENIX_MPI4PY=1 PHOENIX_RECOVER=1 PHOENIX_RANKS=4 PHOENIX_CHECKPOINT_EVERY=10
#   PROGRAM="solver.py data/out" docker compose up --build --scale peer=2
#
# Give PHOENIX_RANKS, or there are only as many ranks as PHOENIX_MIN_PEERS. Have the program write
# under data/, which the containers share. The rest of /app is private to each, so a rank that
# writes there cannot move. To go on after all containers have stopped, also set
# PHOENIX_CHECKPOINT_DIR=data/checkpoints and PHOENIX_RESUME=1.
services:
  peer:
    build:
      context: .
      args:
        - BASE_IMAGE
        - BUILD_IMAGE
        - PIP_NO_INDEX
    command: ${PROGRAM:-examples/lu.py --size 12288}
    environment:
      PHOENIX_PEERS: 1
      # The first container writes this file, with a fresh token; the others join by it.
      PHOENIX_JOB_FILE: /job/job.json
      PHOENIX_LISTEN: 0.0.0.0:7400
      # A container that starts after the job has finished exits 0.
      PHOENIX_NO_RERUN: 1
      PHOENIX_MIN_PEERS: ${PHOENIX_MIN_PEERS:-1}
      # These are passed on only if they are set.
      PHOENIX_MPI4PY:
      PHOENIX_RANKS:
      PHOENIX_RECOVER:
      PHOENIX_CHECKPOINT_EVERY:
      PHOENIX_CHECKPOINT_DIR:
      PHOENIX_RESUME:
      PHOENIX_TRANSPORT:
      PHOENIX_PURE_PYTHON:
      # Containers cannot see that they share cores.
      OMP_NUM_THREADS: ${OMP_NUM_THREADS:-1}
    volumes:
      - job:/job
      - ${DATA:-data}:/app/data
    # Longer than the 25 s that a peer has to hand over.
    stop_grace_period: 30s

volumes:
  job:
  data:
