//! Replaces glibc's `stdout` and `stderr` with streams that call us on the thread that writes.

use std::ffi::{c_char, c_int, c_void};

#[repr(C)]
struct Functions {
    read: usize,
    write: extern "C" fn(*mut c_void, *const c_char, usize) -> isize,
    seek: usize,
    close: usize,
}

/// The start of `struct _IO_FILE`, as `<bits/types/struct_FILE.h>` has it.
#[repr(C)]
struct File {
    flags: c_int,
    pointers: [usize; 13],
    fileno: c_int,
    between: [u8; 44],
    wide_data: *mut c_void,
}

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
    static mut stderr: *mut libc::FILE;
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, functions: Functions) -> *mut libc::FILE;
}

extern "C" fn write(descriptor: *mut c_void, bytes: *const c_char, length: usize) -> isize {
    // SAFETY: the C library passes that many bytes.
    let bytes = unsafe { std::slice::from_raw_parts(bytes.cast(), length) };
    super::output::emit(descriptor.addr() as c_int, bytes).map_or(0, |()| length as isize)
}

/// Call it before any task runs.
pub(super) fn replace() {
    if !cfg!(all(target_env = "gnu", target_pointer_width = "64")) {
        return;
    }
    for (descriptor, variable) in [(1, &raw mut stdout), (2, &raw mut stderr)] {
        let (cookie, functions) =
            (std::ptr::without_provenance_mut(descriptor), Functions { read: 0, write, seek: 0, close: 0 });
        // SAFETY: glibc documents both variables as assignable, and no other thread uses them yet.
        // `File` is part of its ABI, since programs were compiled against that header.
        unsafe {
            let stream = fopencookie(cookie, c"w".as_ptr(), functions);
            if stream.is_null() {
                continue;
            }
            // A buffer would hold the output of several threads.
            libc::setvbuf(stream, std::ptr::null_mut(), libc::_IONBF, 0);
            // `fileno` must give the descriptor, and `freopen` writes to the wide data.
            let (new, old) = (stream.cast::<File>(), (*variable).cast::<File>());
            ((*new).fileno, (*new).wide_data) = (descriptor as c_int, (*old).wide_data);
            *variable = stream;
        }
    }
}
