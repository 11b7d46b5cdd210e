//! Builds a program on this crate, with each feature and against each kind of library.

mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::{real_library, real_prefix, stand_in, stdout_of, workspace};

const ALL: &str = "hjelmn,hpe,device";

/// Prints the build's variant, and then what it finds at run time.
const PROGRAM: &str = r#"
fn main() {
    let library = std::env::args_os().nth(1).map(Into::into);
    let found = xpmem_shim::detect(&xpmem_shim::Options { library, ..Default::default() });
    println!("{}", xpmem_shim::BUILD_VARIANT.map_or("none", |variant| variant.name()));
    println!("{:?} {:?}", found.library, found.xpmem.err());
}
"#;

struct Project(PathBuf);

impl Project {
    fn new() -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("build-probe");
        fs::create_dir_all(folder.join("src")).unwrap();
        let manifest = format!(
            "[workspace]\n[package]\nname = 'probe'\nedition = '2024'\n[profile.dev]\ndebug = false\n\
             [dependencies]\nxpmem-shim = {{ path = {:?}, default-features = false }}\n",
            env!("CARGO_MANIFEST_DIR")
        );
        fs::write(folder.join("Cargo.toml"), manifest).unwrap();
        fs::write(folder.join("src/main.rs"), PROGRAM).unwrap();
        fs::copy(workspace().join("Cargo.lock"), folder.join("Cargo.lock")).unwrap();
        Self(folder)
    }

    /// The build's variant, or its messages if it failed.
    fn build(&self, features: &str, variables: &[(&str, &Path)]) -> Result<String, String> {
        let features: Vec<_> = features
            .split_terminator(',')
            .map(|name| format!("xpmem-shim/{name}"))
            .collect();
        let output = Command::new(env!("CARGO"))
            .current_dir(&self.0)
            .args([
                "build",
                "--offline",
                "--target-dir=target",
                "--features",
                &features.join(","),
            ])
            .env_remove("XPMEM_DIR")
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        let messages = String::from_utf8_lossy(&output.stderr).into_owned();
        if !output.status.success() {
            return Err(messages);
        }
        assert!(!messages.contains("warning"), "{features:?}: {messages}");
        Ok(self.run(None).lines().next().unwrap().into())
    }

    fn build_in(&self, features: &str, prefix: &Path) -> Result<String, String> {
        self.build(features, &[("XPMEM_DIR", prefix)])
    }

    fn run(&self, library: Option<&Path>) -> String {
        stdout_of(Command::new(self.0.join("target/debug/probe")).args(library))
    }
}

fn prefix_of(library: &Path) -> &Path {
    library.ancestors().nth(2).unwrap()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| text.contains(part)),
        "{parts:?} are not all in:\n{text}"
    );
}

/// One test, because the builds share a folder.
#[test]
fn the_build_probes_the_library_and_honours_the_features() {
    let project = Project::new();
    the_link_test_tells_the_variants_apart(&project);
    each_feature_builds_alone(&project);
    a_contradiction_says_what_to_do(&project);
    a_prefix_without_a_library_says_what_to_do(&project);
    no_library_is_no_error(&project);
}

fn the_link_test_tells_the_variants_apart(project: &Project) {
    assert_eq!(project.build_in(ALL, &real_prefix()).unwrap(), "hjelmn");
    assert_has(&project.run(None), &[real_library().to_str().unwrap()]);
    for switches in [&[][..], &["-DPLAIN"]] {
        assert_eq!(
            project
                .build_in(ALL, prefix_of(&stand_in(switches)))
                .unwrap(),
            "hpe"
        );
    }
    // The build's choice does not bind the run.
    assert_has(
        &project.run(Some(&real_library())),
        &[real_library().to_str().unwrap()],
    );

    let pkg_config = real_prefix().join("lib/pkgconfig");
    assert_eq!(
        project
            .build(ALL, &[("PKG_CONFIG_PATH", &pkg_config)])
            .unwrap(),
        "hjelmn"
    );
}

fn each_feature_builds_alone(project: &Project) {
    let hpe = stand_in(&[]);
    assert_eq!(
        project.build_in("hjelmn", &real_prefix()).unwrap(),
        "hjelmn"
    );
    assert_has(&project.run(Some(&hpe)), &["NotCompiledIn(Hpe)"]);
    assert_eq!(project.build_in("hpe", prefix_of(&hpe)).unwrap(), "hpe");
    assert_has(
        &project.run(Some(&real_library())),
        &["NotCompiledIn(Hjelmn)"],
    );
    assert_eq!(
        project.build_in("device", &real_prefix()).unwrap(),
        "device"
    );
    assert_has(&project.run(None), &["\nNone "]);
    assert_eq!(project.build("", &[]).unwrap(), "none");
}

fn a_contradiction_says_what_to_do(project: &Project) {
    let messages = project.build_in("hpe", &real_prefix()).unwrap_err();
    assert_has(
        &messages,
        &["exports xpmem_init", "--features hjelmn", "XPMEM_DIR"],
    );
    let messages = project
        .build_in("hjelmn", prefix_of(&stand_in(&[])))
        .unwrap_err();
    assert_has(
        &messages,
        &["lacks xpmem_init", "--features hpe", "XPMEM_DIR"],
    );
}

fn a_prefix_without_a_library_says_what_to_do(project: &Project) {
    let prefix = tempfile::tempdir().unwrap();
    let advice = [
        prefix.path().to_str().unwrap(),
        "no libxpmem",
        "or unset it",
    ];
    assert_has(&project.build_in(ALL, prefix.path()).unwrap_err(), &advice);
    fs::write(prefix.path().join("libxpmem.so"), "not a library").unwrap();
    assert_has(&project.build_in(ALL, prefix.path()).unwrap_err(), &advice);
    assert_has(
        &project.build_in(ALL, "opt/xpmem".as_ref()).unwrap_err(),
        &["a relative path"],
    );
}

fn no_library_is_no_error(project: &Project) {
    // An empty XPMEM_DIR counts as unset. A machine that has XPMEM finds its own.
    let variant = project.build_in(ALL, "".as_ref()).unwrap();
    assert_eq!(
        variant == "none",
        project.run(None).contains("\nNone "),
        "{variant}"
    );
}
