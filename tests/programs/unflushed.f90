! Prints a line, does not flush it, and waits until it is stopped.
program unflushed
    print '(a)', 'a line of Fortran'
    call sleep(600)
end program
