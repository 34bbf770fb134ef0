//! What a Slurm job holds on each node, and the variables that its steps get there.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::rig::{Sandbox, assert_mentions};
use crate::{beside_slurm, results};

#[test]
fn ranks_get_all_that_the_job_holds_however_it_was_asked_for() {
    // Each request comes with the GPUs and the number of CPUs that it gets on n1 and on n2.
    let requests = [
        ("--ntasks-per-node=4 --gpus-per-task=1", "0,1,2,3 4", "0,1,2,3 4"),
        ("-n 3 -c 2 --gpus-per-task=2 --gpu-bind=single:1", "0,1,2,3 4", "0,1 2"),
        ("--gpus=8", "0,1,2,3 1", "0,1,2,3 1"),
        ("--gpus=7 --mem-per-gpu=50 --gres=nic:1", "0,1,2,3 1", "0,1,2 1"),
        ("--gpus-per-node=2 --cpus-per-gpu=2 --gpu-bind=map_gpu:0", "0,1 4", "0,1 4"),
        ("--gres=gpu:3 --mem=300", "0,1,2 1", "0,1,2 1"),
        ("--gres=gpu:1 --exclusive", "0,1,2,3 4", "0,1,2,3 4"),
        ("--gpus=4 --gpus-per-node=2 --ntasks-per-gpu=2", "0,1 4", "0,1 4"),
    ];
    let sandbox = Sandbox::new();
    sandbox.write("held", "echo $MPICTL_NODE $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE");
    // This prints what Slurm has given to the job and to the agents' step.
    let totals = "for kind in job step; do scontrol show $kind $SLURM_JOB_ID | grep -Em1 ' (Alloc)?TRES='; done";
    sandbox.write("totals", format!("[ $MPICTL_RANK = 1 ] || {{ {totals}; }} >totals-$1"));
    let script = r#"set -e
        number=0
        for request; do
            salloc -Q -N 2 -w n1,n2 $request mpictl run --ppn 1 sh -c ". ./held; . ./totals" - $number >out-$number
            number=$((number + 1))
        done
        salloc -Q -N 3 --exclusive mpictl run --ppn 1 sh held >mixed
        sbatch -Q -N 2 --ntasks-per-node=4 --gpus-per-task=1 -o dealt \
            --wrap 'mpictl run --gpus-per-rank 1 sh held; echo $? >code'
        until [ -s code ]; do sleep 0.1; done"#;
    let Some(command) = beside_slurm(&sandbox, script) else { return };
    let command = requests.iter().fold(command.arg("-"), |command, it| command.arg(it.0));
    assert_eq!(command.finish().code, 0);

    for (number, (request, n1, n2)) in requests.into_iter().enumerate() {
        let output = sandbox.read(&format!("out-{number}"));
        assert_eq!(results(&output), [format!("n1 {n1}"), format!("n2 {n2}")], "{request}");
        let totals = sandbox.read(&format!("totals-{number}"));
        let amounts = |line: &str| -> Vec<String> {
            let all = line.split_once('=').unwrap().1.split(',');
            all.filter(|it| it.starts_with("cpu=") || it.starts_with("mem="))
                .map(From::from)
                .collect()
        };
        let [job, step] = totals.lines().map(amounts).collect::<Vec<_>>().try_into().unwrap();
        // The step of `--external-launcher` has no amounts of its own.
        let is_external = totals.ends_with("TRES=(null)\n");
        assert!(job.len() == 2 && (job == step || is_external), "{request}: {totals}");
    }
    assert_eq!(results(&sandbox.read("mixed")), ["n1 0,1,2,3 4", "n2 0,1,2,3 4", "n3 4"]);
    let dealt: Vec<_> = (0..8).map(|rank| format!("n{} {} 4", rank / 4 + 1, rank % 4)).collect();
    assert_eq!(results(&sandbox.read("dealt")), dealt);
}

#[test]
fn ranks_get_what_a_task_prolog_sets_on_their_host() {
    let sandbox = Sandbox::new();
    let prolog = "#!/bin/sh
        echo export SCRATCH=/on/$SLURMD_NODENAME
        echo export SLINGSHOT_VNIS=$SLURMD_NODENAME
        [ $SLURMD_NODENAME = n1 ] || echo unset PROXY";
    sandbox.write("prolog", prolog);
    fs::set_permissions(sandbox.path("prolog"), fs::Permissions::from_mode(0o755)).unwrap();
    sandbox.write("show", "echo $SLURMD_NODENAME $SCRATCH $SLINGSHOT_VNIS $SLURM_NTASKS $PROXY");
    let job = "#!/bin/sh
        export PROXY=proxy MPICTL_TOKEN=secret
        mpictl run --ppn 1 sh show >plain
        mpictl run --ppn 1 --env SCRATCH=$SCRATCH --env PROXY=mine sh show >chosen
        mpictl run --ppn 1 --no-inherit-env env >bare
        echo $? >code";
    sandbox.write("job", job);
    let script = "sbatch -Q -N 2 --ntasks-per-node 2 job; until [ -s code ]; do sleep 0.1; done";
    let Some(command) = beside_slurm(&sandbox, script) else { return };
    let setting = format!("TaskProlog={}", sandbox.path("prolog").display());
    assert_eq!(command.env("MPICTL_TEST_SLURM_CONF", setting).finish().code, 0);

    assert_eq!(results(&sandbox.read("plain")), ["n1 /on/n1 n1 4 proxy", "n2 /on/n2 n2 4"]);
    assert_eq!(results(&sandbox.read("chosen")), ["n1 /on/n1 n1 4 mine", "n2 /on/n1 n2 4 mine"]);
    let bare = sandbox.read("bare");
    assert_mentions(&bare, &["SLINGSHOT_VNIS=n1", "SLINGSHOT_VNIS=n2"]);
    for hidden in ["PROXY", "MPICTL_TOKEN", "mpictl1:", "DIGESTS", "SLURM_STEP_ID", "SLURM_NTASKS"]
    {
        assert!(!bare.contains(hidden), "{hidden} is in {bare}");
    }
}
