//! What detection finds, and what it says about what does not work.

mod support;

use std::fs;
use std::path::{Path, PathBuf};

use support::{Case, compile, fixture, in_case, in_vm, real_library, stand_in};
use xpmem_shim::Variant::{Device, Hjelmn, Hpe};
use xpmem_shim::backend::DEVICE;
use xpmem_shim::{BUILD_LIBRARY, Choice, Detection, Options, Unusable, Variant, detect};

fn detect_with(choice: Choice, library: Option<&Path>) -> Detection {
    detect(&Options {
        choice,
        library: library.map(Into::into),
    })
}

fn refusal(choice: Choice, library: Option<&Path>) -> (Option<Variant>, Unusable) {
    let detection = detect_with(choice, library);
    (
        detection.found,
        detection.xpmem.expect_err("XPMEM is refused"),
    )
}

fn broken_libraries() -> [(PathBuf, &'static str); 6] {
    [
        (stand_in(&["-DWILD_ADDRESS"]), "cannot be read"),
        (stand_in(&["-DWILD_ADDRESS", "-DPLAIN"]), "cannot be read"),
        (
            stand_in(&["-DWRONG_BYTES"]),
            "does not show the exported bytes",
        ),
        (
            stand_in(&["-DWRONG_BYTES", "-DPLAIN"]),
            "does not show the exported bytes",
        ),
        (
            stand_in(&["-DSNAPSHOT"]),
            "does not show the exported bytes",
        ),
        (
            stand_in(&["-DSAME_ADDRESS"]),
            "is the exported address itself",
        ),
    ]
}

#[test]
fn a_library_that_lies_is_refused_without_harm() {
    for (library, cause) in broken_libraries() {
        // The stand-in aborts if the memory that it pointed at is written to or detached.
        Case::new(library.to_str().unwrap()).run(|| {
            let (found, why) = refusal(Choice::Auto, Some(&library));
            assert_eq!(found, Some(Hpe));
            assert!(why.to_string().contains(cause), "{why}");
        });
    }
}

#[test]
fn a_named_library_that_is_none_is_an_error() {
    for (path, cause) in [
        (Path::new("/nonexistent/libxpmem.so"), "No such file"),
        (&fixture("stand_in.c"), "invalid ELF header"),
        (Path::new("libm.so.6"), "does not export xpmem_make"),
    ] {
        let (found, why) = refusal(Choice::Auto, Some(path));
        let message = why.to_string();
        assert_eq!(found, None);
        assert!(
            message.contains(cause) && message.contains(path.to_str().unwrap()),
            "{message}"
        );
    }
}

#[test]
fn a_forced_variant_refuses_a_library_of_another() {
    for (path, found, wanted) in [(real_library(), Hjelmn, Hpe), (stand_in(&[]), Hpe, Hjelmn)] {
        Case::new(found.name()).run(|| {
            let refused = refusal(Choice::Only(wanted), Some(&path));
            assert_eq!(
                refused,
                (
                    Some(found),
                    Unusable::OtherVariant {
                        path,
                        found,
                        wanted
                    }
                )
            );
        });
    }
}

#[test]
fn choosing_none_loads_nothing() {
    Case::new("none").run(|| {
        assert_eq!(
            refusal(Choice::None, Some(&real_library())),
            (None, Unusable::SwitchedOff)
        );
        assert!(
            !fs::read_to_string("/proc/self/maps")
                .unwrap()
                .contains("libxpmem")
        );
    });
}

#[test]
fn choices_are_read_in_any_case() {
    assert_eq!("HPE".parse(), Ok(Choice::Only(Hpe)));
    assert_eq!("Auto".parse(), Ok(Choice::Auto));
    assert_eq!("none".parse(), Ok(Choice::None));
    assert_eq!(
        "sgi".parse::<Choice>(),
        Err("auto, hjelmn, hpe, device or none")
    );
}

#[test]
fn the_loaders_path_is_searched() {
    for (library, variant) in [(real_library(), Hjelmn), (stand_in(&[]), Hpe)] {
        Case::new(variant.name())
            .env("LD_LIBRARY_PATH", library.parent().unwrap())
            .run(|| {
                let detection = detect(&Options::default());
                match BUILD_LIBRARY {
                    Some(_) => assert_eq!(detection.found, xpmem_shim::BUILD_VARIANT),
                    None => assert_eq!(
                        (detection.found, detection.library.as_ref()),
                        (Some(variant), Some(&library))
                    ),
                }
            });
    }
}

#[test]
fn a_search_lists_no_folder_and_makes_few_look_ups_in_each() {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, log) = (scratch.path().to_str().unwrap(), scratch.path().join("log"));
    Case::new("traced")
        .env("LD_LIBRARY_PATH", folder)
        .under(&[
            "strace",
            "-f",
            "-e",
            "trace=%file,getdents64",
            "-o",
            log.to_str().unwrap(),
        ])
        .run(|| {
            assert!(!Path::new("/begin").exists());
            detect(&Options::default());
            assert!(!Path::new("/end").exists());
        });
    if in_case() {
        return;
    }
    let log = fs::read_to_string(log).unwrap();
    let calls = log
        .split_once("\"/begin\"")
        .unwrap()
        .1
        .split_once("\"/end\"")
        .unwrap()
        .0;
    assert!(!calls.contains("getdents"), "{calls}");
    // The loader's walk through its own system folders is local, and no cost of a shared disk.
    let ours = calls.lines().filter(|call| {
        call.contains("xpmem") && !call.contains("\"/lib") && !call.contains("\"/usr/lib/")
    });
    assert!((1..=12).contains(&ours.count()), "{calls}");
}

#[test]
#[ignore = "needs the VM"]
fn vm_detection_falls_back_and_names_each_fault() {
    let failing =
        ["MAKE", "GET", "ATTACH"].map(|call| (call, stand_in(&[&format!("-DFAILING={call}")])));
    let lying = ["-DTRUNCATED", "-DFALSE_FAILURE"].map(|switch| stand_in(&[switch]));
    let other_major = compile(
        &fixture("other_major.c"),
        "other_major.so",
        &["-shared", "-fPIC"],
    );
    let libraries = [
        (Some(real_library()), Hjelmn),
        (Some(stand_in(&[])), Hpe),
        (None, Device),
    ];
    let choose =
        |variant, library: &Option<PathBuf>| refusal(Choice::Only(variant), library.as_deref());
    in_vm(|| {
        for (call, library) in &failing {
            Case::new(*call).run(|| {
                let message = refusal(Choice::Auto, Some(library))
                    .1
                    .to_string()
                    .to_uppercase();
                assert!(
                    message.contains(&format!("XPMEM_{call}")) && message.contains("NOT PERMITTED"),
                    "{message}"
                );
            });
        }
        for library in &lying {
            Case::new(library.to_str().unwrap()).run(|| {
                let why = refusal(Choice::Auto, Some(library)).1;
                assert!(matches!(why, Unusable::SelfTest { .. }), "{why}");
                assert!(
                    !fs::read_to_string("/proc/self/maps")
                        .unwrap()
                        .contains(DEVICE)
                );
            });
        }
        Case::new("past a broken library")
            .env("LD_LIBRARY_PATH", lying[0].parent().unwrap())
            .run(|| {
                let variant = detect(&Options::default()).xpmem.unwrap().variant();
                assert_eq!(variant, xpmem_shim::BUILD_VARIANT.unwrap_or(Device));
            });
        Case::new("another major version")
            .env("LD_PRELOAD", &other_major)
            .run(|| {
                for (library, variant) in [&libraries[0], &libraries[2]] {
                    assert_eq!(
                        choose(*variant, library),
                        (Some(*variant), Unusable::ModuleVersion(0x30001))
                    );
                }
            });
        let denied = Unusable::DeviceDenied {
            owner: 0,
            mode: 0o600,
        };
        for (setup, why, remedy) in [
            (
                "chmod 600 /dev/xpmem && exec setpriv --reuid 65534 --inh-caps +dac_read_search --ambient-caps +dac_read_search \"$@\"",
                denied,
                "chmod 666",
            ),
            (
                "rm /dev/xpmem && exec \"$@\"",
                Unusable::NoDevice,
                "modprobe xpmem",
            ),
            (
                "touch /dev/xpmem && exec \"$@\"",
                Unusable::NotTheDevice,
                "remove /dev/xpmem",
            ),
        ] {
            Case::new(remedy).under(&["sh", "-c", setup, "sh"]).run(|| {
                for (library, variant) in &libraries {
                    assert_eq!(choose(*variant, library).1, why, "{variant}");
                }
                assert!(why.remedy().contains(remedy) && why.to_string().contains(DEVICE));
            });
        }
    });
}
