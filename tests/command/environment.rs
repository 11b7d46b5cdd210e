//! What `xpshm run` sets, and what it keeps.

use std::collections::BTreeMap;

use crate::support::{Ucx, each, plugin};
use crate::{User, XPSHM, stdout, variables};

fn under_run(user: &User, given: &[(&str, &str)]) -> BTreeMap<String, String> {
    let mut command = user.command(XPSHM);
    command.envs(given.iter().copied());
    variables(&stdout(command.args(["run", "--", "env"])))
}

fn steered(set: &BTreeMap<String, String>) -> bool {
    set.contains_key("OMPI_MCA_opal_common_ucx_tls")
}

#[test]
fn loads_the_plugin_and_steers_open_mpi_and_ucx() {
    let set = under_run(&User::new(), &[]);
    assert_eq!(set["LD_PRELOAD"], plugin().display().to_string());
    assert_eq!(set["OMPI_MCA_pml_ob1_priority"], "18");
    assert!(set["OMPI_MCA_opal_common_ucx_tls"].ends_with(",rocm_ipc,xpshm"));
    assert!(!set.contains_key("UCX_TLS") && !set.contains_key("OMPI_MCA_osc"));
}

#[test]
fn drops_no_method_of_allocation_that_a_ucx_has() {
    let user = User::new();
    let ours = under_run(&user, &[]).remove("UCX_ALLOC_PRIO").unwrap();
    assert!(ours.starts_with("md:xpshm,"));
    each(Ucx::all(), |ucx| {
        let listing = stdout(user.command(ucx.prefix().join("bin/ucx_info")).arg("-c"));
        let mut rest = ours.split(',');
        let default = &variables(&listing)["UCX_ALLOC_PRIO"];
        assert!(default.split(',').all(|it| rest.any(|ours| ours == it)));
    });
}

#[test]
fn a_relative_report_folder_becomes_absolute() {
    let user = User::new();
    let set = under_run(&user, &[("UCX_XPSHM_REPORT", "reports")]);
    assert_eq!(
        set["UCX_XPSHM_REPORT"],
        user.path("reports").to_str().unwrap()
    );
}

#[test]
fn joins_only_transport_lists_that_ask_for_shared_memory() {
    let user = User::new();
    let joined = ["sm", "rc,shm", "mm,self", "posix,self", "cma", r"\sysv,tcp"];
    each(joined, |list| {
        let set = under_run(&user, &[("UCX_TLS", list)]);
        assert_eq!(set["UCX_TLS"], format!("{list},xpshm"));
    });
    let kept = [
        "all",
        "",
        "tcp,self",
        "rc,sm:aux",
        "^tcp",
        "^sm",
        "^ib,posix",
        "^xpshm",
        "xpshm,sm",
        r"sm,\xpshm",
        "smx",
    ];
    each(kept, |list| {
        assert_eq!(under_run(&user, &[("UCX_TLS", list)])["UCX_TLS"], *list);
    });
}

#[test]
fn puts_our_domain_before_the_users_methods() {
    let rows = [
        ("huge,heap", "md:xpshm,huge,heap"),
        ("mmap,md:xpshm", "md:xpshm,mmap"),
        ("", "md:xpshm"),
    ];
    each(rows, |(given, wanted)| {
        let set = under_run(&User::new(), &[("UCX_ALLOC_PRIO", given)]);
        assert_eq!(set["UCX_ALLOC_PRIO"], *wanted);
    });
}

#[test]
fn gives_packed_messages_a_rendezvous_unless_the_user_has_chosen() {
    const NAME: &str = "UCX_RNDV_THRESH_FALLBACK";
    let user = User::new();
    assert_eq!(under_run(&user, &[])[NAME], "256k");
    user.write("ucx.conf", "UCX_RNDV_THRESH_FALLBACK=1m\n");
    assert_eq!(under_run(&user, &[])[NAME], "1m");
    assert_eq!(under_run(&user, &[(NAME, "inf")])[NAME], "inf");
}

#[test]
fn follows_a_renamed_transport() {
    let given = [("UCX_XPSHM_NAME", "other"), ("UCX_TLS", "sm")];
    assert_eq!(under_run(&User::new(), &given)["UCX_TLS"], "sm,other");
}

#[test]
fn builds_on_ucx_conf() {
    let user = User::new();
    let text = "# UCX_TLS=tcp\nUCX_TLS = rc,sm ; why\nUCX_ALLOC_PRIO=thp,heap\n";
    user.write("site/ucx.conf", text);
    let site = ("UCX_CONFIG_DIR", "site");
    let set = under_run(&user, &[site]);
    assert_eq!(set["UCX_TLS"], "rc,sm,xpshm");
    assert_eq!(set["UCX_ALLOC_PRIO"], "md:xpshm,thp,heap");
    assert_eq!(
        under_run(&user, &[site, ("UCX_TLS", "ud")])["UCX_TLS"],
        "ud"
    );

    user.write("ucx.conf", "[Some]\nCPU model=Other\nUCX_TLS=sm\n");
    assert!(!under_run(&user, &[site]).contains_key("UCX_TLS"));
}

#[test]
fn steers_nothing_when_the_plugin_is_turned_off() {
    let user = User::new();
    user.write("ucx.conf", "UCX_XPSHM_ENABLE=Off\n");
    let set = under_run(&user, &[("UCX_TLS", "sm")]);
    assert_eq!(set["UCX_TLS"], "sm");
    assert!(!steered(&set) && !set.contains_key("UCX_ALLOC_PRIO"));
}

#[test]
fn keeps_the_users_open_mpi_parameters() {
    let rows = [
        ("OMPI_MCA_pml", "ob1", false),
        ("OMPI_MCA_pml", "ob1,ucx", false),
        ("OMPI_MCA_pml", "^ucx", false),
        ("OMPI_MCA_pml", "^cm", true),
        ("OMPI_MCA_pml", "ucx,ob1", true),
        ("OMPI_MCA_pml_ob1_priority", "30", false),
        ("OMPI_MCA_mpi_ft_enable", "true", false),
        ("OMPI_MCA_osc", "rdma", true),
        ("OMPI_MCA_btl", "^openib", true),
        ("OMPI_MCA_pml_ucx_tls", "^xpshm", false),
        ("UCX_DEBUG_SIGNO", "USR1", true),
    ];
    each(rows, |&(name, value, wanted)| {
        let set = under_run(&User::new(), &[(name, value)]);
        assert_eq!((set[name].as_str(), steered(&set)), (value, wanted));
    });

    let user = User::new();
    user.write(".openmpi/mca-params.conf", "# pml = ob1\npml_ucx_tls = a\n");
    assert_eq!(under_run(&user, &[])["OMPI_MCA_pml_ucx_tls"], "a,xpshm");
    user.write("mine.conf", "-x A=1 -mca\tpml ob1 --mca coll ^sm\n");
    let set = under_run(&user, &[("OMPI_MCA_mca_base_param_files", "mine.conf")]);
    assert!(!steered(&set) && !set.contains_key("OMPI_MCA_pml"));
}

#[test]
fn hastens_blocking_rendezvous_only_for_a_heap_in_a_job_that_would_not_have_used_ucx() {
    const NAME: &str = "UCX_XPSHM_HEAP_RENDEZVOUS";
    const HEAP: (&str, &str) = ("UCX_XPSHM_HEAP", "y");
    let user = User::new();
    let early = |given: &[_]| under_run(&user, given).remove(NAME);
    assert_eq!(early(&[HEAP]).as_deref(), Some("y"));
    assert_eq!(early(&[HEAP, (NAME, "n")]).as_deref(), Some("n"));
    assert_eq!(early(&[]), None);
    let in_script = |(name, value): (&str, &str)| {
        let script = format!("{name}={value} PMIX_RANK=1 SLURM_JOB_NUM_NODES=1 exec $0");
        on_node_with("true", &[HEAP], &["sh", "-c", &script]).remove(NAME)
    };
    assert_eq!(in_script(("OMPI_MCA_btl", "self,sm")).as_deref(), Some("y"));
    for buffering in [
        ("OMPI_MCA_pml", "ucx"),
        ("OMPI_MCA_btl", "^vader"),
        ("OMPI_MCA_btl_sm_eager_limit", "1m"),
        ("UCX_RNDV_SEND_NBR_THRESH", "1m"),
    ] {
        assert_eq!(early(&[HEAP, buffering]), None, "{buffering:?}");
        assert_eq!(in_script(buffering).as_deref(), Some("n"), "{buffering:?}");
    }
    for line in [&format!("{NAME}=n\n"), "UCX_RNDV_SEND_NBR_THRESH=1m\n"] {
        user.write("ucx.conf", line);
        assert_eq!(early(&[HEAP]), None, "{line}");
    }
}

#[test]
fn lifts_only_a_sites_exclusion_of_ucx() {
    let rows = [
        ("", None, true),
        ("pml = ^ucx", Some("^xpshm"), true),
        ("pml = ^cm,ucx", Some("^cm,xpshm"), true),
        ("pml = ^cm", None, true),
        ("pml = cm", None, false),
    ];
    each(rows, |&(line, pml, wanted)| {
        let user = User::new();
        user.write("site/openmpi-mca-params.conf", line);
        let set = under_run(&user, &[("OPAL_SYSCONFDIR", "site")]);
        assert_eq!(set.get("OMPI_MCA_pml").map(String::as_str), pml);
        assert_eq!(steered(&set), wanted);
    });
}

#[test]
fn keeps_the_users_preloads_first() {
    let set = under_run(&User::new(), &[("LD_PRELOAD", "libm.so.6 libdl.so.2")]);
    let wanted = format!("libm.so.6 libdl.so.2:{}", plugin().display());
    assert_eq!(set["LD_PRELOAD"], wanted);
}

#[test]
fn a_second_run_changes_nothing() {
    let user = User::new();
    let given = [
        ("UCX_TLS", "sm,self"),
        ("LD_PRELOAD", "libm.so.6"),
        ("SLURM_EXPORT_ENV", "NONE"),
        ("ASAN_OPTIONS", "verbosity=0"),
    ];
    let mut nested = user.command(XPSHM);
    nested.envs(given).args(["run", "--", XPSHM, "run", "env"]);
    assert_eq!(variables(&stdout(&mut nested)), under_run(&user, &given));
}

#[test]
fn joins_slurms_export_list() {
    let list =
        |given| under_run(&User::new(), &[("SLURM_EXPORT_ENV", given)])["SLURM_EXPORT_ENV"].clone();
    assert_eq!(list("ALL,A=1"), "ALL,A=1");
    assert!(list("NONE").starts_with("ASAN_OPTIONS,LD_PRELOAD,OMPI_MCA_"));
    assert!(list("A=1,PATH").starts_with("A=1,PATH,ASAN_OPTIONS,LD_PRELOAD,"));
}

/// What a command gets on a node that has only the stand-in for a device that `make` makes.
fn on_node_with(make: &str, given: &[(&str, &str)], command: &[&str]) -> BTreeMap<String, String> {
    let user = User::new();
    let script = format!(
        r#"mount -t tmpfs none /sys/class && mount -t tmpfs none /dev && cd /sys/class &&
        {make} && "$@""#
    );
    let mut unshare = user.command("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", &script, "sh"]);
    unshare.args([XPSHM, "run"]).args(command);
    variables(&stdout(unshare.arg("env").envs(given.to_vec())))
}

#[test]
fn leaves_another_fabric_alone_but_on_one_node_or_on_request() {
    let ranks = |local| {
        [
            ("OMPI_COMM_WORLD_SIZE", "4"),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", local),
        ]
    };
    assert!(steered(&on_node_with(
        "mkdir -p infiniband/mlx5_0",
        &[],
        &[]
    )));
    assert!(!steered(&on_node_with(
        "true",
        &[("SLINGSHOT_VNIS", "9")],
        &[]
    )));
    assert!(!steered(&on_node_with(
        "touch /dev/nvidiactl",
        &ranks("4"),
        &[]
    )));
    let cards = [
        "mkdir -p cxi/cxi0",
        "mkdir -p bxi/bxi0",
        "mkdir -p infiniband/hfi1_0",
        "mkdir -p infiniband/usnic_0",
        "mkdir -p infiniband/rdmap0s6/device && ln -s ../efa infiniband/rdmap0s6/device/driver",
    ];
    each(cards, |card| {
        let with = |given: &[(&str, &str)]| steered(&on_node_with(card, given, &[]));
        assert!(!with(&[]) && !with(&[("SLURM_JOB_NUM_NODES", "2")]) && !with(&ranks("2")));
        assert!(with(&[("SLURM_JOB_NUM_NODES", "1")]) && with(&ranks("4")));
        assert!(with(&[("OMPI_MCA_pml", "ucx")]));
    });
}

#[test]
fn a_rank_takes_back_what_its_node_shows_to_be_wrong() {
    let script = "mkdir -p cxi/cxi0; PMIX_RANK=1 exec $0";
    let set = on_node_with("true", &[], &["sh", "-c", script]);
    for name in ["OMPI_MCA_pml", "OMPI_MCA_pml_ob1_priority"] {
        assert!(!set.contains_key(name), "{set:?}");
    }
}
