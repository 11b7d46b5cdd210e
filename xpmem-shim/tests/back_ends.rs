//! One suite, run over every back end on a real module.
#![allow(unsafe_code)]

mod support;

use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::{fs, thread};

use support::{Case, in_vm, real_library, stand_in};
use xpmem_shim::Variant::{Device, Hjelmn, Hpe};
use xpmem_shim::backend::{Address, READ_WRITE};
use xpmem_shim::{
    Attachment, Choice, Error, Extent, Options, SegmentId, Variant, Xpmem, detect,
    end_of_user_space, page_size,
};

const MIB: usize = 1 << 20;

struct Subject {
    options: Options,
    switches: &'static [&'static str],
}

impl Subject {
    fn open(&self) -> Xpmem {
        detect(&self.options).xpmem.unwrap()
    }

    fn has(&self, switch: &str) -> bool {
        self.switches.contains(&switch)
    }
}

fn subjects() -> Vec<(Variant, Subject)> {
    let subject = |variant, library, switches| {
        (
            variant,
            Subject {
                options: Options {
                    choice: Choice::Only(variant),
                    library,
                },
                switches,
            },
        )
    };
    let shapes: [&[&str]; 5] = [
        &[],
        &["-DPLAIN"],
        &["-DNO_WHOLE_SPACE"],
        &["-DMINIMAL", "-DINTERRUPTED"],
        &["-DNO_PLACEMENT"],
    ];
    let open = [
        subject(Hjelmn, Some(real_library()), &[][..]),
        subject(Device, None, &[]),
    ];
    open.into_iter()
        .chain(shapes.map(|switches| subject(Hpe, Some(stand_in(switches)), switches)))
        .collect()
}

#[test]
#[ignore = "needs the VM"]
fn vm_every_back_end_shares_memory() {
    let subjects = subjects();
    in_vm(|| {
        for (variant, subject) in &subjects {
            Case::new(format!("{variant} {:?}", subject.switches)).run(|| {
                let neighbour = Neighbour::new();
                let xpmem = subject.open();
                assert_eq!(xpmem.variant(), *variant);
                assert_eq!(
                    xpmem.exports_whole_space(),
                    !subject.has("-DNO_WHOLE_SPACE")
                );
                a_peer_reads_and_writes_heap_and_stack(subject, &xpmem);
                exports_are_reused(&xpmem);
                a_segment_ends_with_its_owner(subject, &xpmem);
                another_user_is_refused(subject, &xpmem);
                bad_ranges_are_errors(&xpmem);
                attachments_are_placed_and_leave_nothing(subject, &xpmem);
                threads_attach_at_once(&xpmem);
                a_forked_child_spoils_nothing(&xpmem);
                drop(xpmem);
                neighbour.check();
            });
        }
        if !support::in_case() {
            let pages = fs::read_to_string("/proc/xpmem/global_pages").unwrap();
            let counts: Vec<u64> = pages
                .split_whitespace()
                .filter_map(|word| word.parse().ok())
                .collect();
            assert!(counts[0] > 0 && counts[0] == counts[1], "{pages}");
        }
    });
}

/// A word seen through an attachment.
struct Window {
    attachment: Attachment,
    offset: usize,
}

impl Window {
    fn new(xpmem: &Xpmem, extent: Extent, address: usize) -> Self {
        let offset = address % page_size();
        let permit = xpmem.permit(extent.id).unwrap();
        Self {
            attachment: permit
                .attach(address - offset - extent.base, offset + 8)
                .unwrap(),
            offset,
        }
    }

    fn on_own(xpmem: &Xpmem, word: *const u64) -> Self {
        Self::new(
            xpmem,
            xpmem.covering(word as usize, 8).unwrap(),
            word as usize,
        )
    }

    fn word(&self) -> *mut u64 {
        self.attachment.as_ptr().wrapping_add(self.offset).cast()
    }
}

fn load(word: *const u64) -> u64 {
    // SAFETY: every caller passes a live, aligned word.
    unsafe { word.read_volatile() }
}

fn store(word: *mut u64, value: u64) {
    // SAFETY: every caller passes a live, aligned word.
    unsafe { word.write_volatile(value) }
}

fn new_word(value: u64) -> *mut u64 {
    Box::into_raw(Box::new(value))
}

fn forked(body: impl FnOnce()) -> ExitStatus {
    // SAFETY: the only other thread is the harness's, which waits and holds no lock.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        ExitStatus::from_raw(status)
    }
}

fn a_peer_reads_and_writes_heap_and_stack(subject: &Subject, xpmem: &Xpmem) {
    let mut on_stack = 0;
    // SAFETY: getauxval has no preconditions. The bytes that it points to are no longer used.
    let near_top = unsafe { libc::getauxval(libc::AT_RANDOM) }.next_multiple_of(8) as *mut u64;
    for word in [new_word(0), &raw mut on_stack, near_top] {
        store(word, 1);
        let extent = xpmem.covering(word as usize, 8).unwrap();
        assert!(extent.base + extent.len <= end_of_user_space());
        let peer = forked(|| {
            // The child's own copy must not be what it sees.
            store(word, 0);
            let window = Window::new(&subject.open(), extent, word as usize);
            assert_eq!(load(window.word()), 1);
            store(window.word(), 2);
        });
        assert!(peer.success());
        assert_eq!(load(word), 2);
    }
}

fn exports_are_reused(xpmem: &Xpmem) {
    let base = 0x1000_0000_0000;
    let first = xpmem.covering(base, 1).unwrap();
    // More than the exports that a process may make in its life.
    for step in 0..70_000 {
        assert_eq!(xpmem.covering(base + step * 4099, MIB), Ok(first));
    }
    let (start, len) = (base - 5, 2048 * MIB);
    assert!(xpmem.covering(start, len).unwrap().contains(start, len));
    let last = xpmem.covering(end_of_user_space() - 1, 1).unwrap();
    let permit = xpmem.permit(last.id).unwrap();
    permit.attach(last.len - page_size(), page_size()).unwrap();
    permit.attach(last.len, page_size()).unwrap_err();
}

fn a_segment_ends_with_its_owner(subject: &Subject, xpmem: &Xpmem) {
    let word = new_word(7);
    let segment = xpmem.export(word as usize, 8).unwrap();
    let extent = segment.extent();
    assert_eq!(extent.len, page_size());
    assert_eq!(load(Window::new(xpmem, extent, word as usize).word()), 7);
    xpmem
        .permit(extent.id)
        .unwrap()
        .attach(0, page_size() + 1)
        .unwrap_err();
    drop(segment);
    assert_eq!(xpmem.permit(extent.id).is_ok(), subject.has("-DMINIMAL"));
}

fn another_user_is_refused(subject: &Subject, xpmem: &Xpmem) {
    let extent = xpmem.covering(new_word(0) as usize, 8).unwrap();
    let stranger = forked(|| {
        // The library is loaded already, so its folder need not be open to this user.
        // SAFETY: the calls take only numbers.
        assert_eq!(unsafe { libc::setgid(65534) | libc::setuid(65534) }, 0);
        assert_eq!(
            subject.open().permit(extent.id).unwrap_err().errno(),
            libc::EACCES
        );
    });
    assert!(stranger.success());
}

fn bad_ranges_are_errors(xpmem: &Xpmem) {
    xpmem.covering(usize::MAX - 1, 8).unwrap_err();
    xpmem.covering(1 << 62, 8).unwrap_err();
    xpmem.export(page_size(), 0).unwrap_err();
    for id in [0, -1, i64::MAX] {
        xpmem.permit(SegmentId(id)).unwrap_err();
    }
    let permit = xpmem.permit(xpmem.covering(0, 1).unwrap().id).unwrap();
    for (start, len) in [
        (1, page_size()),
        (0, 0),
        (0, usize::MAX),
        (usize::MAX / 2 + 1, page_size()),
    ] {
        assert_eq!(
            permit.attach(start, len).unwrap_err(),
            Error::Range { start, len }
        );
    }
}

fn attachments_are_placed_and_leave_nothing(subject: &Subject, xpmem: &Xpmem) {
    let mapped = || {
        fs::read_to_string("/proc/self/statm")
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .to_owned()
    };
    let permit = xpmem.permit(xpmem.covering(0, 1).unwrap().id).unwrap();
    let before = mapped();
    for offset in (0..20).map(|step| step * 37 * page_size()) {
        let attachment = permit.attach(offset, 3 * MIB + 1).unwrap();
        assert_eq!(attachment.len(), 3 * MIB + page_size());
        if xpmem.variant() == Hpe && !subject.has("-DNO_PLACEMENT") {
            assert_eq!(attachment.as_ptr() as usize % (2 * MIB), offset % (2 * MIB));
        }
    }
    assert_eq!(mapped(), before);
}

fn threads_attach_at_once(xpmem: &Xpmem) {
    thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for value in thread * 100..thread * 100 + 25 {
                    assert_eq!(load(Window::on_own(xpmem, new_word(value)).word()), value);
                }
            });
        }
    });
}

fn a_forked_child_spoils_nothing(xpmem: &Xpmem) {
    let word = new_word(3);
    let segment = xpmem.export(word as usize, 8).unwrap();
    let mut inherited = Some((Window::new(xpmem, segment.extent(), word as usize), segment));
    let child = forked(|| {
        assert_eq!(xpmem.covering(word as usize, 8), Err(Error::Forked));
        let (window, segment) = inherited.take().unwrap();
        assert_eq!(xpmem.permit(segment.id()).unwrap_err(), Error::Forked);
        drop((window, segment));
    });
    assert!(child.success());
    store(word, 4);
    assert_eq!(load(inherited.unwrap().0.word()), 4);
}

/// Another user of XPMEM in the process, as an MPI library is: it was there first.
struct Neighbour {
    source: *mut u64,
    alias: *const u64,
}

impl Neighbour {
    fn new() -> Self {
        let options = Options {
            library: Some(real_library()),
            ..Options::default()
        };
        let calls = detect(&options).xpmem.unwrap().backend().unwrap();
        let source = new_word(5);
        let in_page = source as usize % page_size();
        let segment = calls
            .make(source as usize - in_page, page_size(), 0o600)
            .unwrap();
        let from = Address {
            apid: calls.get(segment, READ_WRITE).unwrap(),
            offset: 0,
        };
        // SAFETY: no address is asked for.
        let alias =
            (unsafe { calls.attach(from, page_size(), 0) }.unwrap() + in_page) as *const u64;
        assert_eq!(load(alias), 5);
        Self { source, alias }
    }

    fn check(&self) {
        // A detection that fails must be as harmless as one that succeeds.
        let wrong = Options {
            choice: Choice::Only(Hpe),
            library: Some(real_library()),
        };
        detect(&wrong).xpmem.unwrap_err();
        store(self.source, 6);
        assert_eq!(load(self.alias), 6);
    }
}
