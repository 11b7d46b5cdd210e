//! What `xpshm run` sets, and what it keeps.

use std::collections::BTreeMap;

use crate::support::{each, plugin};
use crate::{User, XPSHM, stdout, variables};

fn under_run(user: &User, given: &[(&str, &str)]) -> BTreeMap<String, String> {
    let mut command = user.command(XPSHM);
    command.envs(given.iter().copied());
    variables(&stdout(command.args(["run", "--", "env"])))
}

#[test]
fn loads_the_plugin_and_steers_open_mpi_and_ucx() {
    let set = under_run(&User::new(), &[]);
    assert_eq!(set["LD_PRELOAD"], plugin().display().to_string());
    assert_eq!(set["OMPI_MCA_pml"], "ucx");
    assert_eq!(set["OMPI_MCA_osc"], "ucx,sm");
    assert_eq!(set["OMPI_MCA_pml_ucx_tls"], "any");
    assert_eq!(set["OMPI_MCA_pml_ucx_devices"], "any");
    assert!(set["UCX_ALLOC_PRIO"].starts_with("md:xpshm,md:sysv,"));
    assert!(!set.contains_key("UCX_TLS"));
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
    assert!(!set.contains_key("OMPI_MCA_pml") && !set.contains_key("UCX_ALLOC_PRIO"));
}

#[test]
fn keeps_the_users_open_mpi_parameters() {
    let steered = |set: &BTreeMap<_, _>| set.contains_key("OMPI_MCA_pml_ucx_tls");
    let rows = [
        ("OMPI_MCA_pml", "ob1", false),
        ("OMPI_MCA_pml", "^ucx", false),
        ("OMPI_MCA_pml", "^cm", true),
        ("OMPI_MCA_pml", "ucx,ob1", true),
        ("OMPI_MCA_mtl", "psm2", false),
        ("OMPI_MCA_osc", "rdma", true),
        ("OMPI_MCA_opal_common_ucx_tls", "rc_verbs", false),
    ];
    each(rows, |&(name, value, wanted)| {
        let set = under_run(&User::new(), &[(name, value)]);
        assert_eq!((set[name].as_str(), steered(&set)), (value, wanted));
    });

    let user = User::new();
    user.write(".openmpi/mca-params.conf", "# pml = ob1\nosc = rdma\n");
    let set = under_run(&user, &[]);
    assert!(steered(&set) && !set.contains_key("OMPI_MCA_osc"));
    user.write("mine.conf", "--mca pml ob1\n");
    let set = under_run(&user, &[("OMPI_MCA_mca_base_param_files", "mine.conf")]);
    assert!(!steered(&set) && !set.contains_key("OMPI_MCA_pml"));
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
    assert!(list("NONE").starts_with("LD_PRELOAD,OMPI_MCA_osc,OMPI_MCA_pml,"));
    assert!(list("A=1,PATH").starts_with("A=1,PATH,LD_PRELOAD,"));
}

#[test]
fn forces_ucx_on_another_fabric_only_for_one_node_or_on_request() {
    let forced = |device: &str, given: &[(&str, &str)]| {
        let user = User::new();
        let mut command = user.command("unshare");
        let script = r#"mount -t tmpfs none /sys/class && mkdir -p "/sys/class/$0" && "$@""#;
        command.args(["--map-root-user", "--mount", "sh", "-c", script, device]);
        command.args([XPSHM, "run", "env"]).envs(given.to_vec());
        let set = variables(&stdout(&mut command));
        assert!(set.contains_key("LD_PRELOAD"));
        set.contains_key("OMPI_MCA_pml_ucx_tls")
    };
    let ranks = |local| {
        [
            ("OMPI_COMM_WORLD_SIZE", "4"),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", local),
        ]
    };
    assert!(forced("infiniband/mlx5_0", &[]));
    assert!(!forced("net", &[("SLINGSHOT_VNIS", "1024")]));
    each(["cxi/cxi0", "infiniband/hfi1_0"], |device| {
        assert!(!forced(device, &[]));
        assert!(!forced(device, &[("SLURM_JOB_NUM_NODES", "2")]));
        assert!(!forced(device, &ranks("2")));
        assert!(forced(device, &[("SLURM_JOB_NUM_NODES", "1")]));
        assert!(forced(device, &ranks("4")));
        assert!(forced(device, &[("OMPI_MCA_pml", "ucx")]));
    });
}
