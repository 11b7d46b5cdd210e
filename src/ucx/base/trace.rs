//! A line in UCX's log for each operation, under `UCX_LOG_LEVEL=data`, as its own transports give.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::fmt::Debug;
use std::sync::atomic::Ordering::Relaxed;

use super::objects::{Ep, Iface, State};
use crate::span::Span;
use crate::ucx::abi::BaseIface;
use crate::ucx::abi::flags::{
    UCS_LOG_LEVEL_TRACE_DATA, UCT_AM_TRACE_TYPE_RECV, UCT_AM_TRACE_TYPE_SEND,
};

type Tracer = unsafe extern "C" fn(*mut c_void, c_uint, u8, *const u8, usize, *mut c_char, usize);

impl<S: State> Ep<S> {
    #[inline(always)]
    pub fn traces(&self) -> bool {
        self.log_level.load(Relaxed) >= UCS_LOG_LEVEL_TRACE_DATA
    }
}

impl<S: State> Iface<S> {
    #[inline(always)]
    pub fn traces(&self) -> bool {
        self.log_level.load(Relaxed) >= UCS_LOG_LEVEL_TRACE_DATA
    }

    #[inline(always)]
    pub fn trace_access(&self, operation: &dyn Debug, len: usize, remote: u64) {
        if self.traces() {
            self.plugin.libuct.log(
                UCS_LOG_LEVEL_TRACE_DATA,
                &format_args!("{operation:?} of {len} bytes at {remote:#x}"),
            );
        }
    }

    /// UCP's tracer says what the message means.
    #[cold]
    pub fn trace_message(&self, sent: bool, id: u8, payload: Span) {
        let (way, kind) = if sent {
            ("TX", UCT_AM_TRACE_TYPE_SEND)
        } else {
            ("RX", UCT_AM_TRACE_TYPE_RECV)
        };
        let mut meaning = [0u8; 256];
        // SAFETY: UCX set the tracer and its argument, or left it null. It reads the payload, and
        // writes a string within the length that it is given.
        unsafe {
            let base = &*self.as_ptr().cast::<BaseIface>();
            if let Some(tracer) =
                std::mem::transmute::<*const c_void, Option<Tracer>>(base.am_tracer)
            {
                tracer(
                    base.am_tracer_arg,
                    kind,
                    id,
                    payload.as_ptr(),
                    payload.len(),
                    meaning.as_mut_ptr().cast(),
                    meaning.len() - 1,
                );
            }
        }
        let meaning = CStr::from_bytes_until_nul(&meaning)
            .unwrap_or_default()
            .to_string_lossy();
        self.plugin.libuct.log(
            UCS_LOG_LEVEL_TRACE_DATA,
            &format_args!("{way} am_id {id} len {} {meaning}", payload.len()),
        );
    }
}
