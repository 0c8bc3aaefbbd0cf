//! UCX's C interface, as far as it is used here, found at run time.
//!
//! The layouts are those of `ucp/api/ucp.h`. UCX reads only the fields that a mask names, and only
//! ever appends fields, so one binary serves every release from 1.12 on.

use std::{
    env,
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem::MaybeUninit,
    ptr,
    sync::OnceLock,
};

const VARIABLE: &str = "WHIMBREL_UCX_LIBRARY";
pub(super) const OLDEST: (c_uint, c_uint) = (1, 12);

pub(super) type Handle = *mut c_void;
pub(super) type Status = i8;

pub(super) const OK: Status = 0;
pub(super) const IN_PROGRESS: Status = 1;
/// A pointer from this value up to -1 is a status.
pub(super) const LAST_ERROR: isize = -100;

#[repr(C)]
pub(super) struct ContextParams {
    pub field_mask: u64,
    pub features: u64,
    pub rest: [u64; 16],
}

#[repr(C)]
pub(super) struct WorkerParams {
    pub field_mask: u64,
    pub thread_mode: c_uint,
    pub rest: [u64; 32],
}

#[repr(C)]
pub(super) struct EndpointParams {
    pub field_mask: u64,
    pub address: *const u8,
    pub error_mode: c_uint,
    pub on_error: extern "C" fn(Handle, Handle, Status),
    pub on_error_argument: Handle,
    pub rest: [u64; 16],
}

#[repr(C)]
#[derive(Default)]
pub(super) struct RequestParams {
    pub field_mask: u32,
    pub flags: u32,
    pub rest: [u64; 16],
}

#[repr(C)]
#[derive(Default)]
pub(super) struct TagInfo {
    pub tag: u64,
    pub len: usize,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            fn find_in(file: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is the one that the header declares, and the file is never closed.
                unsafe { Ok(Self { $($name: *file.get(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    ucs_status_string(Status) -> *const c_char;
    ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    ucp_config_read(*const c_char, *const c_char, *mut Handle) -> Status;
    ucp_config_modify(Handle, *const c_char, *const c_char) -> Status;
    ucp_config_release(Handle);
    ucp_init_version(c_uint, c_uint, *const ContextParams, Handle, *mut Handle) -> Status;
    ucp_worker_create(Handle, *const WorkerParams, *mut Handle) -> Status;
    ucp_worker_get_address(Handle, *mut *const u8, *mut usize) -> Status;
    ucp_worker_get_efd(Handle, *mut c_int) -> Status;
    ucp_worker_progress(Handle) -> c_uint;
    ucp_worker_arm(Handle) -> Status;
    ucp_ep_create(Handle, *const EndpointParams, *mut Handle) -> Status;
    ucp_ep_close_nbx(Handle, *const RequestParams) -> Handle;
    ucp_tag_send_sync_nbx(Handle, *const u8, usize, u64, *const RequestParams) -> Handle;
    ucp_tag_probe_nb(Handle, u64, u64, c_int, *mut TagInfo) -> Handle;
    ucp_tag_msg_recv_nbx(Handle, *mut u8, usize, Handle, *const RequestParams) -> Handle;
    ucp_request_check_status(Handle) -> Status;
    ucp_request_free(Handle);
}

impl Library {
    /// The library, or why it cannot be had.
    pub(super) fn get() -> Result<&'static Self, String> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(String::clone)
    }

    fn load() -> Result<Self, String> {
        let name = env::var_os(VARIABLE).unwrap_or("libucp.so.0".into());
        let explain = |error: libloading::Error| {
            std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
        };
        // SAFETY: the library's constructors only set up its own state, and its signal handlers.
        let file = keeping_signals(|| unsafe { libloading::Library::new(&name) }).map_err(explain)?;
        let library = Self::find_in(Box::leak(Box::new(file))).map_err(explain)?;
        let (major, minor, _) = library.version();
        if (major, minor) < OLDEST {
            return Err(format!("version {major}.{minor} is older than {}.{}", OLDEST.0, OLDEST.1));
        }
        Ok(library)
    }

    pub(super) fn version(&self) -> (c_uint, c_uint, c_uint) {
        let mut version = (0, 0, 0);
        // SAFETY: it writes the three numbers.
        unsafe { (self.ucp_get_version)(&mut version.0, &mut version.1, &mut version.2) };
        version
    }

    pub(super) fn check(&self, status: Status) -> Result<(), String> {
        if status == OK {
            return Ok(());
        }
        // SAFETY: every status has a static text.
        Err(unsafe { CStr::from_ptr((self.ucs_status_string)(status)) }.to_string_lossy().into_owned())
    }
}

/// UCX takes these signals as it loads, after which a hang-up would no longer end the process.
fn keeping_signals<T>(load: impl FnOnce() -> T) -> T {
    let saved = [libc::SIGHUP, libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE].map(|signal| {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: it only reads the signal's action.
        unsafe { libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) };
        (signal, action)
    });
    let loaded = load();
    for (signal, action) in saved {
        // SAFETY: the action is the one that the signal had.
        unsafe { libc::sigaction(signal, action.as_ptr(), ptr::null_mut()) };
    }
    loaded
}
