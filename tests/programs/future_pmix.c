/* Poses as a libpmix of a version that does not exist yet. Nothing but its version may be asked of it. */
#include <stdlib.h>

const char *PMIx_Get_version(void) { return "OpenPMIx 7.0.1"; }
void PMIx_server_init(void) { abort(); }
void PMIx_server_register_nspace(void) { abort(); }
void PMIx_server_register_client(void) { abort(); }
void PMIx_server_dmodex_request(void) { abort(); }
