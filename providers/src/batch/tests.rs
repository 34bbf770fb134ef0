use super::*;

/// `FILE` in a value is the path of a file that holds `file`.
fn read(variables: &[(&str, &str)], file: &str, set: &[&str]) -> Result<Allocation, String> {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, file).unwrap();
    let path = saved.path().to_str().unwrap();
    let mut settings = Settings::new(crate::setting_keys());
    set.iter().for_each(|each| settings.set(&each.replace("FILE", path)).unwrap());
    let lookup = |name: &str| {
        variables.iter().find(|(known, _)| *known == name).map(|(_, it)| it.replace("FILE", path))
    };
    Allocation::read(&settings, &lookup, None).map_err(|it| it.to_string().replace(path, "FILE"))
}

fn room(allocation: &Allocation, cpus_per_rank: u32) -> String {
    allocation.room(cpus_per_rank).map(|(host, ranks)| format!("{host}*{ranks} ")).collect()
}

const SLURM: [(&str, &str); 4] = [
    ("SLURM_JOB_ID", "1"),
    ("SLURM_JOB_NODELIST", "n[1-3]"),
    ("SLURM_TASKS_PER_NODE", "2(x2),1"),
    ("SLURM_JOB_CPUS_PER_NODE", "4(x2),2"),
];

#[test]
fn a_host_that_recurs_is_one_member_with_all_its_slots() {
    let lines = "\u{feff}a\r\nb\r\n\r\nA\r\n";
    for (variables, file) in [
        (&[("LOADLBATCH", "yes"), ("LOADL_PROCESSOR_LIST", "a b a ")][..], ""),
        (
            &[("LOADLBATCH", "YES"), ("LOADL_HOSTFILE", "FILE"), ("LOADL_PROCESSOR_LIST", "c")],
            lines,
        ),
        (&[("PBS_NODEFILE", "FILE")], lines),
        (&[("LSB_MCPU_HOSTS", "a 1 b 1 a 1 ")], ""),
        (&[("PE_HOSTFILE", "FILE")], "a 1 all.q@a UNDEFINED\r\nb\t1 q <NULL>\n\na 1 big.q@a 0,0\n"),
    ] {
        assert_eq!(room(&read(variables, file, &[]).unwrap(), 1), "a*2 b*1 ", "{variables:?}");
    }
}

#[test]
fn ranks_are_bounded_by_slots_and_by_cpus() {
    let allocation = read(&SLURM, "", &[]).unwrap();
    let rooms = [1, 2, 4].map(|cpus| room(&allocation, cpus));
    assert_eq!(rooms, ["n1*2 n2*2 n3*1 ", "n1*2 n2*2 n3*1 ", "n1*1 n2*1 n3*0 "]);
    let cores = |cpus| allocation.roster(cpus).cores.into_values().collect::<Vec<_>>();
    assert_eq!([cores(1), cores(2), cores(4)], [[2, 2, 1], [4, 4, 2], [4, 4, 2]]);
}

#[test]
fn inside_a_step_its_own_nodes_count_and_a_host_file_beats_all() {
    let step = [&[("SLURM_TASKS_PER_NODE", "1"), ("SLURM_STEP_NODELIST", "n2")], &SLURM[..]];
    let allocation = read(&step.concat(), "", &[]).unwrap();
    assert_eq!((room(&allocation, 1).as_str(), allocation.whole), ("n2*1 ", false));
    let allocation = read(&SLURM, "n3:4", &["batch.hostfile=FILE"]).unwrap();
    assert_eq!((room(&allocation, 1).as_str(), allocation.whole), ("n3*4 ", false));
    assert!(read(&SLURM, "", &[]).unwrap().whole);
}

#[test]
fn hosts_are_never_guessed() {
    let short =
        [("LOADLBATCH", "yes"), ("LOADL_PROCESSOR_LIST", "a"), ("LOADL_TOTAL_TASKS", "200")];
    for (variables, file, complaint) in [
        (&[("LOADLBATCH", "no")][..], "", "not inside a batch allocation"),
        (&[("LOADLBATCH", "yes")], "", "job_type = MPICH"),
        (&short, "", "it lists 1 task, and LOADL_TOTAL_TASKS is 200"),
        (&SLURM[..1], "", "SLURM_JOB_NODELIST: it is not set"),
        (&[SLURM[0], SLURM[1], ("SLURM_TASKS_PER_NODE", "2")], "", "1 count for 3 nodes"),
        (&[("PBS_NODEFILE", "FILE")], "a\n-oProxyCommand=x\n", "PBS_NODEFILE: FILE:2: "),
        (&[("LSB_MCPU_HOSTS", "a 2 b")], "", "host b is not followed by a number"),
        (&[("PE_HOSTFILE", "FILE")], "a 1 q\nb many q\n", "FILE:2: host b"),
        (&[("PE_HOSTFILE", "FILE")], "", "FILE: no host"),
    ] {
        let error = read(variables, file, &[]).unwrap_err();
        assert!(error.contains(complaint) && error.lines().count() <= 2, "{error}");
    }
    assert!(read(&[], "a", &["batch.hostfile=FILE"]).unwrap_err().contains("batch.launcher"));
    assert!(read(&SLURM, "", &["batch.launcher=ssh 'a"]).unwrap_err().contains("quotation"));
}
