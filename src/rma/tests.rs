//! Keys that are renewed for another rendezvous.
#![allow(unsafe_code)]

use super::access::Access;
use super::key::{Key, rights};
use super::remote_key::{ErrorMode, RemoteKey};
use crate::cpu::copy::copy;
use crate::error::Error;
use crate::runtime::Runtime;
use crate::settings::Settings;
use crate::span::{Buffer, Span, SpanMut, Transfer};

#[test]
fn a_key_is_renewed_only_for_the_same_memory_and_then_has_the_new_range() {
    let runtime = Runtime::start(&Settings::default()).unwrap();
    let context = &runtime.context;
    let [memory, other] = [(); 2].map(|()| context.registry.allocate(8).unwrap());
    copy(memory.span().part(0, 8), Span::of(b"abcdwxyz"));
    // SAFETY: each is dropped before its allocation.
    let register = |span: SpanMut| unsafe {
        (context.registry).register((span.as_ptr(), span.len()), rights::ALL)
    };
    let spans = [memory.span().part(0, 4), memory.span().part(4, 4)];
    let [first, second, third] = [spans[0], spans[1], other.span()].map(|it| register(it).unwrap());
    let [first_key, good, elsewhere] = [&first, &second, &third].map(|it| it.key(None, false));
    let mut key = RemoteKey::open(context, first_key, ErrorMode::None).unwrap();
    assert!(key.is_renewable() && !key.note_use());

    let damages: [fn(&mut Key); 5] = [
        |key| key.slot = Key::NO_SLOT,
        |key| key.generation = 0,
        |key| key.len = 1 << 20,
        |key| key.owner.secret ^= 1,
        |key| key.flags &= !Key::IN_ARENA,
    ];
    for damage in damages {
        let mut wire = good;
        damage(&mut wire);
        assert!(!key.renew(wire));
    }
    assert!(!key.renew(elsewhere) && key.renew(good) && !key.note_use());

    let get = |remote| {
        let mut bytes = [0; 4];
        let local = Buffer::Get(SpanMut::of(&mut bytes));
        let outcome = (key.allows(remote, 4, rights::GET))
            .and_then(|()| Access::new(context).copy_alone(&key, Transfer { local, remote }));
        outcome.map(|()| bytes)
    };
    assert_eq!(get(good.start), Ok(*b"wxyz"));
    assert!(get(first_key.start).is_err());
    drop((first, second));
    assert_eq!(get(good.start), Err(Error::StaleKey));
    drop(memory);
    assert!(!key.is_renewable());
}
