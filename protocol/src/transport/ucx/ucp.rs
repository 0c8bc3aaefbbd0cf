//! UCX's objects behind safe types. None of them leaves the thread that made it.

use std::{
    env,
    ffi::CStr,
    mem,
    os::fd::BorrowedFd,
    ptr::{self, null_mut},
};

use parking_lot::Mutex;

use super::{
    Reach,
    library::{
        ContextParams, EndpointParams, Handle, IN_PROGRESS, LAST_ERROR, Library, OK, OLDEST, RequestParams,
        Status, TagInfo, WorkerParams,
    },
};
use crate::linux::Window;

const FEATURE_TAG: u64 = 1;
const FEATURE_WAKEUP: u64 = 1 << 4;
const FIELD_FLAGS: u32 = 1 << 4;
const CLOSE_BY_FORCE: u32 = 1;
/// The peer's address, the mode of error handling, and the handler.
const ENDPOINT_FIELDS: u64 = 0b111;
const HANDLE_PEER_ERRORS: u32 = 1;

/// Memory that UCX has to itself for the length of one transfer.
pub(super) enum Buffer {
    Heap(Vec<u8>),
    Window(Window),
}

impl Buffer {
    fn span(&mut self) -> (*mut u8, usize) {
        match self {
            Self::Heap(bytes) => (bytes.as_mut_ptr(), bytes.len()),
            Self::Window(window) => window.span(),
        }
    }
}

/// What UCX calls a worker: one process's means of sending and receiving. It lasts for ever.
pub(super) struct Station {
    library: &'static Library,
    handle: Handle,
    address: Vec<u8>,
    events: BorrowedFd<'static>,
    failed: &'static Mutex<Vec<usize>>,
}

/// The way to another station.
pub(super) struct Endpoint(Handle);

/// A message that has been announced, and must be received for its sender to go on.
pub(super) struct Message {
    handle: Handle,
    pub tag: u64,
    pub len: usize,
}

/// A send, receive or close that is under way.
pub(super) struct Transfer {
    library: &'static Library,
    /// Null once it has ended.
    request: Handle,
    status: Status,
    buffer: Buffer,
}

/// What the user has not chosen by UCX's own variables.
fn settings(library: &Library, reach: Reach) -> Vec<(&'static CStr, &'static CStr)> {
    let (is_set, mut settings) = (|name| env::var_os(name).is_some(), Vec::new());
    let mut transports = env::var("UCX_TLS").unwrap_or_else(|_| "all".into());
    match reach {
        _ if is_set("UCX_TLS") || is_set("UCX_NET_DEVICES") => {}
        // UCX listens on every device that it may use.
        Reach::SameHost => settings.push((c"NET_DEVICES", c"lo")),
        // Containers may share memory and not a network, where UCX's wake-ups are lost.
        Reach::OtherHosts => {
            settings.push((c"TLS", c"^sm"));
            transports = "^sm".into();
        }
    }
    // UCX warns on standard output of a setting for a transport that it may not use.
    let allows = |names: &[&str]| {
        let mut listed = transports.trim_start_matches('^').split(',');
        listed.any(|name| name == "all" || names.contains(&name)) != transports.starts_with('^')
    };
    // Without it, UCX passes over shared memory.
    if !is_set("UCX_MM_ERROR_HANDLING") && allows(&["sm", "shm", "mm", "posix", "sysv"]) {
        settings.push((c"MM_ERROR_HANDLING", c"y"));
    }
    // A port that a firewall hides must not stop the thread that serves every link.
    if !is_set("UCX_TCP_CONN_NB") && allows(&["tcp"]) {
        settings.push((if library.version() < (1, 16, 0) { c"CONN_NB" } else { c"TCP_CONN_NB" }, c"y"));
    }
    settings
}

impl Station {
    pub(super) fn open(library: &'static Library, reach: Reach) -> Result<Self, String> {
        let (mut config, mut context, mut handle) = (null_mut(), null_mut(), null_mut());
        let (mut address, mut address_len, mut events) = (ptr::null(), 0, -1);
        let features = ContextParams { field_mask: 1, features: FEATURE_TAG | FEATURE_WAKEUP, rest: [0; _] };
        let one_thread = WorkerParams { field_mask: 1, thread_mode: 0, rest: [0; _] };
        // SAFETY: each call gets what the one before made, and what they make is never destroyed, so
        // the address and the descriptor stay good.
        unsafe {
            library.check((library.ucp_config_read)(ptr::null(), ptr::null(), &mut config))?;
            for (name, value) in settings(library, reach) {
                (library.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
            }
            let status = (library.ucp_init_version)(OLDEST.0, OLDEST.1, &features, config, &mut context);
            (library.ucp_config_release)(config);
            library.check(status)?;
            library.check((library.ucp_worker_create)(context, &one_thread, &mut handle))?;
            library.check((library.ucp_worker_get_address)(handle, &mut address, &mut address_len))?;
            library.check((library.ucp_worker_get_efd)(handle, &mut events))?;
            Ok(Self {
                library,
                handle,
                address: std::slice::from_raw_parts(address, address_len).into(),
                events: BorrowedFd::borrow_raw(events),
                failed: Box::leak(Box::default()),
            })
        }
    }

    pub(super) fn address(&self) -> &[u8] {
        &self.address
    }

    /// Becomes readable at the first event after [`Self::arm`].
    pub(super) fn events(&self) -> BorrowedFd<'static> {
        self.events
    }

    /// Whether anything moved.
    pub(super) fn progress(&self) -> bool {
        // SAFETY: the handle is good, on this thread.
        unsafe { (self.library.ucp_worker_progress)(self.handle) != 0 }
    }

    /// Whether it is now safe to sleep.
    pub(super) fn arm(&self) -> bool {
        // SAFETY: the handle is good, on this thread.
        unsafe { (self.library.ucp_worker_arm)(self.handle) == OK }
    }

    /// `address` comes from a peer that has proved the secret.
    pub(super) fn connect(&self, address: &[u8]) -> Result<Endpoint, String> {
        extern "C" fn note(failed: Handle, endpoint: Handle, _: Status) {
            // SAFETY: the argument is a station's list, which is never freed.
            unsafe { &*failed.cast::<Mutex<Vec<usize>>>() }.lock().push(endpoint.addr());
        }
        let params = EndpointParams {
            field_mask: ENDPOINT_FIELDS,
            address: address.as_ptr(),
            error_mode: HANDLE_PEER_ERRORS,
            on_error: note,
            on_error_argument: ptr::from_ref(self.failed).cast_mut().cast(),
            rest: [0; _],
        };
        let mut endpoint = null_mut();
        // SAFETY: the address is one that UCX made, and is read only during the call.
        self.library.check(unsafe { (self.library.ucp_ep_create)(self.handle, &params, &mut endpoint) })?;
        Ok(Endpoint(endpoint))
    }

    /// The ids of the endpoints that have failed since the last call.
    pub(super) fn take_failed(&self) -> Vec<usize> {
        mem::take(&mut self.failed.lock())
    }

    /// Ends the endpoint's transfers too.
    pub(super) fn close(&self, endpoint: Endpoint) -> Transfer {
        let params = RequestParams { field_mask: FIELD_FLAGS, flags: CLOSE_BY_FORCE, rest: [0; _] };
        // SAFETY: the endpoint is given up here.
        let request = unsafe { (self.library.ucp_ep_close_nbx)(endpoint.0, &params) };
        self.transfer(request, Buffer::Heap(Vec::new()))
    }

    /// The transfer ends only once the peer has begun to receive the message.
    pub(super) fn send(&self, endpoint: &Endpoint, tag: u64, mut buffer: Buffer) -> Transfer {
        let ((start, len), params) = (buffer.span(), RequestParams::default());
        // SAFETY: the transfer keeps the memory until UCX is done with it.
        let request = unsafe { (self.library.ucp_tag_send_sync_nbx)(endpoint.0, start, len, tag, &params) };
        self.transfer(request, buffer)
    }

    /// The next message of any tag. Those from one endpoint come in the order of their sending.
    pub(super) fn next_message(&self) -> Option<Message> {
        let mut info = TagInfo::default();
        // SAFETY: the handle is good, on this thread.
        let handle = unsafe { (self.library.ucp_tag_probe_nb)(self.handle, 0, 0, 1, &mut info) };
        (!handle.is_null()).then_some(Message { handle, tag: info.tag, len: info.len })
    }

    /// A buffer that is too short discards the message, and fails the transfer.
    pub(super) fn receive(&self, message: Message, mut buffer: Buffer) -> Transfer {
        let ((start, len), params) = (buffer.span(), RequestParams::default());
        // SAFETY: the message is given up here, and the transfer keeps the memory until UCX is done.
        let request =
            unsafe { (self.library.ucp_tag_msg_recv_nbx)(self.handle, start, len, message.handle, &params) };
        self.transfer(request, buffer)
    }

    fn transfer(&self, returned: Handle, buffer: Buffer) -> Transfer {
        let (request, status) = match returned.addr() as isize {
            status @ LAST_ERROR..=0 => (null_mut(), status as Status),
            _ => (returned, IN_PROGRESS),
        };
        Transfer { library: self.library, request, status, buffer }
    }
}

impl Endpoint {
    pub(super) fn id(&self) -> usize {
        self.0.addr()
    }
}

impl Transfer {
    /// Once it has ended: the buffer, or why it failed.
    pub(super) fn outcome(&mut self) -> Option<Result<Buffer, String>> {
        if !self.request.is_null() {
            // SAFETY: the request has not been freed.
            self.status = unsafe { (self.library.ucp_request_check_status)(self.request) };
            if self.status == IN_PROGRESS {
                return None;
            }
            // SAFETY: it has ended, and the pointer is given up here.
            unsafe { (self.library.ucp_request_free)(mem::replace(&mut self.request, null_mut())) };
        }
        Some(self.library.check(self.status).map(|()| self.take_buffer()))
    }

    fn take_buffer(&mut self) -> Buffer {
        mem::replace(&mut self.buffer, Buffer::Heap(Vec::new()))
    }
}

impl Drop for Transfer {
    /// UCX may yet touch the memory of a transfer that has not ended.
    fn drop(&mut self) {
        if !self.request.is_null() {
            mem::forget(self.take_buffer());
        }
    }
}
